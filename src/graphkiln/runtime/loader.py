"""Maps object code into this process."""

import uuid
from collections.abc import Mapping
from functools import cache

import llvmlite.binding as llvm


@cache
def _linker() -> llvm.LLJIT:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()


class Library:
    """Functions that may call each other and the C library. They are unmapped when this is dropped."""

    def __init__(self, objects: Mapping[str, bytes]) -> None:
        """`objects` holds each function's object code under its name."""
        builder = llvm.JITLibraryBuilder().add_current_process()
        for name, code in objects.items():
            builder.add_object_img(code).export_symbol(name)
        self._linked = builder.link(_linker(), uuid.uuid4().hex)

    def address(self, name: str) -> int:
        return int(self._linked[name])
