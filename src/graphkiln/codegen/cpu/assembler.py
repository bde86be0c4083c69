"""LLVM IR text to object code."""

from functools import cache

import llvmlite.binding as llvm

from graphkiln.codegen.cpu.host import Cpu


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def assemble(text: str, cpu: Cpu) -> bytes:
    """The generators write vector code themselves, so only the cheapest clean-up passes run."""
    _initialize()
    machine = llvm.Target.from_triple(cpu.triple).create_target_machine(
        cpu=cpu.name, features=cpu.features, opt=2, reloc="pic", codemodel="small"
    )
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = cpu.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))
