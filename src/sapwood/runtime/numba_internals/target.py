"""The Numba target that kernels compile for, which leaves the rest of the process's Numba code as it is.

Numba's CPU target optimises every function and generates its machine code, then does both again inside each of its
callers. Here a subroutine stays as unoptimised LLVM IR, and each kernel is optimised once, with all that it calls.
"""

import gc
from collections.abc import Sequence
from functools import partial
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import _dynfunc, types  # type: ignore[attr-defined]
from numba.core import codegen, config, cpu, dispatcher, externals, registry, target_extension, utils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.datamodel.models import DataModel

from sapwood.runtime.instruction_set import select_instruction_set
from sapwood.runtime.numba_internals import NumbaType, Signature, Values
from sapwood.runtime.numba_internals.front_end import Compiler, TypingContext

TARGET_NAME = "sapwood"


class _Library(codegen.JITCodeLibrary):
    """The LLVM module of one function."""

    is_kernel = False
    _unparsed_bitcode = b""

    @classmethod
    def _unserialize(cls, codegen: _Codegen, state: tuple[str, str, tuple[bytes, bytes]]) -> _Library:
        """Load a cached kernel's machine code. Its bitcode is needed only if another kernel calls it."""
        name, _, (machine_code, bitcode) = state
        library = cls(codegen, name)
        library.is_kernel, library._unparsed_bitcode = True, bitcode
        library.enable_object_caching()
        library._set_compiled_object(machine_code)
        library._finalize_final_module()
        return library

    def _get_module_for_linking(self) -> llvm.ModuleRef:
        if self._unparsed_bitcode:
            self._shared_module, self._unparsed_bitcode = llvm.parse_bitcode(self._unparsed_bitcode), b""
        return super()._get_module_for_linking()

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return self._codegen._engine.get_function_address(name)

    def finalize(self) -> None:
        """Link each subroutine once, into the kernel. Numba would copy it into every caller on the way there."""
        if not self.is_kernel:
            self._finalized = True
            return
        dependencies: dict[_Library, None] = {}
        _collect_dependencies(self, dependencies)
        self._linking_libraries = [*reversed(dependencies)]  # LLVM links only the functions that already have a caller.
        super().finalize()

    def _optimize_functions(self, module: llvm.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


def _collect_dependencies(library: _Library, dependencies: dict[_Library, None]) -> None:
    """Add the libraries that `library` calls, directly or not, each after its own callees."""
    for callee in library._linking_libraries:
        if callee not in dependencies:
            _collect_dependencies(callee, dependencies)
            dependencies[callee] = None


class _Codegen(codegen.JITCPUCodegen):
    _library_class = _Library

    def _get_host_cpu_name(self) -> str:
        return config.CPU_NAME or select_instruction_set(_get_host_features())  # type: ignore[attr-defined]

    def _get_host_cpu_features(self) -> str:
        return config.CPU_FEATURES or ""  # type: ignore[attr-defined]


def _get_host_features() -> dict[str, bool]:
    return {feature[1:]: feature.startswith("+") for feature in codegen.get_host_cpu_features().split(",")}


def _convert_argument(builder: IRBuilder, model: DataModel, value: Value) -> Value:
    if isinstance(model.fe_type, types.Omitted):
        return ir.Constant(model.get_value_type(), None)
    if value.type != model.get_value_type():  # A tuple that holds a literal is a struct, and any other is an array.
        return model.from_argument(builder, model.as_argument(builder, value))
    return value


class _ArgumentPacker:
    """Passes each argument as one LLVM value. Numba flattens a tuple of arrays into hundreds of arguments."""

    def __init__(self, models: Sequence[DataModel]) -> None:
        self.models, self.argument_types = models, [model.get_value_type() for model in models]

    def as_arguments(self, builder: IRBuilder, values: Values) -> Values:
        return [_convert_argument(builder, *pair) for pair in zip(self.models, values, strict=True)]

    def from_arguments(self, builder: IRBuilder, arguments: Values) -> Values:
        return arguments

    def assign_names(self, arguments: Values, names: Sequence[str]) -> None:
        for argument, name in zip(arguments, names, strict=True):
            argument.name = name


class _Context(cpu.CPUContext):
    @global_compiler_lock
    def init(self) -> None:
        self.is32bit = utils.MACHINE_BITS == 32
        self._internal_codegen = _Codegen(TARGET_NAME)
        externals.c_math_functions.install(self)

    def get_function(self, function: object, signature: Signature, _firstcall: bool = True) -> object:
        if function == "__array__":  # Asked at every array access. Numba would reload its registries to find nothing.
            raise NotImplementedError
        return super().get_function(function, signature, _firstcall)

    def get_arg_packer(self, argument_types: Sequence[NumbaType]) -> _ArgumentPacker:
        return _ArgumentPacker([self.data_model_manager[each] for each in argument_types])

    def create_cpython_wrapper(self, library: _Library, *arguments: object, **options: object) -> None:
        library.is_kernel = True
        super().create_cpython_wrapper(library, *arguments, **options)

    def get_executable(self, library: _Library, descriptor: Any, environment: object) -> object:
        if library.is_kernel:
            return super().get_executable(library, descriptor, environment)
        # Numba identifies a subroutine by this object, and never calls it.
        return _dynfunc.make_function(descriptor.lookup_module(), descriptor.qualname, "", 0, environment, (library,))


class _Descriptor(registry.CPUTarget):
    @utils.threadsafe_cached_property
    def _toplevel_typing_context(self) -> TypingContext:
        return TypingContext()

    @utils.threadsafe_cached_property
    def _toplevel_target_context(self) -> _Context:
        return _Context(self.typing_context, self._target_name)


class _Target(target_extension.CPU):
    """Inherits every overload that Numba has for the CPU."""


class _Dispatcher(dispatcher.Dispatcher):
    targetdescr = _Descriptor(TARGET_NAME)

    def _compilation_chain_init_hook(self) -> None:
        """Skip the search of every installed package for Numba extensions. Compiling does it, and loading need not."""

    @global_compiler_lock
    def compile(self, signature: Any) -> object:
        was_collecting = gc.isenabled()
        gc.disable()  # The compiler creates millions of objects, and nearly all live until it returns.
        try:
            with target_extension.target_override(TARGET_NAME):
                return super().compile(signature)
        finally:
            if was_collecting:
                gc.enable()


jit = partial(numba.jit, nopython=True, _target=TARGET_NAME, pipeline_class=Compiler)

target_extension.target_registry[TARGET_NAME] = _Target
target_extension.dispatcher_registry[_Target] = _Dispatcher
target_extension.jit_registry[_Target] = jit
