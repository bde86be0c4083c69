"""Maps object code into this process."""

from collections.abc import Callable, Mapping
from functools import cache

import llvmlite.binding as llvm

from graphkiln.backends.cpu.codegen.assembler import assemble
from graphkiln.backends.cpu.codegen.emitter import LlvmFunction
from graphkiln.backends.cpu.host import host_cpu
from graphkiln.runtime.cache import cache_key, read, write

# Two threads may both fill a `functools.cache`, and the loser's library must stay mapped too.
_permanent: list["Library"] = []


class Library:
    """Functions that may call each other and the C library. They are unmapped when this is dropped."""

    def __init__(self, objects: Mapping[str, bytes]) -> None:
        """`objects` holds each function's object code under its name."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        builder = llvm.JITLibraryBuilder().add_current_process()
        for name, code in objects.items():
            builder.add_object_img(code).export_symbol(name)
        # A shared linker would keep some kilobytes of each library forever.
        # JITLink keeps an object's sections together. The default linker aborts if they land over 2 GiB apart.
        self._linker = llvm.create_lljit_compiler(use_jit_link=True)
        self._linked = builder.link(self._linker, "graphkiln")

    def address(self, name: str) -> int:
        return int(self._linked[name])


@cache
def runtime_function(emit: Callable[[LlvmFunction], None]) -> int:
    """The address of a function of the runtime's own, whose body `emit` writes. It is never unmapped."""
    cpu, name = host_cpu(), f"graphkiln_{emit.__name__.partition('emit_')[2]}"
    key = cache_key(emit.__module__, name, repr(cpu))
    if (code := read("runtime", key)) is None:
        function = LlvmFunction(name, cpu)
        emit(function)
        code = assemble(function.module_text(), cpu)
        write("runtime", key, code)
    library = Library({name: code})
    _permanent.append(library)
    return library.address(name)
