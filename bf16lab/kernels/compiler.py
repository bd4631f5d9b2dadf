"""Compile LLVM IR to machine code in this process."""

import hashlib
import os
import threading
import weakref
from collections.abc import Sequence

import llvmlite.binding as llvm

#: A fork waits for a compilation, since its child would inherit llvmlite's lock for ever.
_COMPILING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_COMPILING.acquire, after_in_parent=_COMPILING.release, after_in_child=_COMPILING.release
    )

#: The last object files by their IR's hash, so that a model with new weights is not compiled again.
_RECENT: dict[bytes, bytes] = {}
_MOST_RECENT = 16


class MachineCode:
    """A compiled module that uses only the CPU's `features`. Its memory is freed with this object."""

    def __init__(self, text: str, features: Sequence[str]) -> None:
        with _COMPILING:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
                cpu="x86-64", features=",".join(f"+{feature}" for feature in features), opt=2, jit=True
            )
            # The shared context would keep every module's types and constants.
            context = llvm.create_context()
            module = llvm.parse_assembly(text, context)
            self._engine = llvm.create_mcjit_compiler(module, machine)
            weakref.finalize(self, _free, self._engine, context).atexit = False
            key = hashlib.sha256(f"{features}{text}".encode()).digest()
            compiled = _RECENT.pop(key, None)
            if compiled is None:
                module.verify()
                _simplify(module, machine)
            made: list[bytes] = []
            self._engine.set_object_cache(lambda _, data: made.append(data), lambda _: compiled)
            self._engine.finalize_object()
            _RECENT[key] = compiled or made.pop()
            if len(_RECENT) > _MOST_RECENT:
                del _RECENT[next(iter(_RECENT))]

    def address(self, name: str) -> int:
        with _COMPILING:
            return int(self._engine.get_function_address(name))


def _free(engine: llvm.ExecutionEngine, context: llvm.ContextRef) -> None:
    """In this order. Left to the garbage collector, the context might go first, and the process with it."""
    engine.close()
    context.close()


def _simplify(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """The IR is written already vectorized and unrolled, so a few quick passes are enough."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
