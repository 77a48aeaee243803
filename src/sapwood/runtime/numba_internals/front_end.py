"""Numba's typing and lowering, without the work that kernels do not need. They are half of the time to compile."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite.ir import Value
from numba import types
from numba.core import cgutils, compiler, compiler_machinery, ir, lowering, targetconfig, typed_passes, typing
from numba.extending import models, register_model

from sapwood.runtime.numba_internals import ArrayFields, Context, NumbaType, Signature, Values

UNUSED_PASSES = frozenset(
    {
        *("with_lifting", "inline_closure_likes", "nopython_rewrites"),  # For `with`, closures and array expressions.
        *("ir_processing", "ir_legalization"),  # The lifetimes of variables, for reference counts.
        "annotate_types",
    }
)


class _CachingFunction(types.Function):
    """Caches a function's signatures. Numba tries dozens of templates at a call, to type it and again to lower it."""

    _impl_keys: dict[object, object]

    def __init__(self, templates: Any, is_caller_inlined: bool) -> None:
        self._is_caller_inlined = is_caller_inlined  # The callee inherits this flag, so it is compiled for each value.
        self._resolved: dict[object, tuple[Signature, object]] = {}
        super().__init__(templates)

    @property
    def key(self) -> Any:
        return *super().key, self._is_caller_inlined

    def get_call_type(self, context: Context, arguments: Any, keywords: Any) -> Signature:
        if (key := (*arguments, *dict(keywords).items())) not in self._resolved:
            signature: Signature = super().get_call_type(context, arguments, keywords)
            self._resolved[key] = signature, self.get_impl_key(signature)
        signature, implementation = self._resolved[key]
        self._impl_keys[signature.args] = implementation
        return signature


register_model(_CachingFunction)(models.OpaqueModel)
_get_caching_function = cache(_CachingFunction)


class TypingContext(typing.Context):
    def resolve_value_type(self, value: object) -> NumbaType:
        value_type, flags = super().resolve_value_type(value), targetconfig.ConfigStack.top_or_none()
        if type(value_type) is types.Function and flags is not None and not flags.nrt:
            return _get_caching_function(value_type.templates, flags.forceinline)
        return value_type

    def _resolve_user_function_type(self, function: object, *arguments: Any) -> Signature:
        if function is operator.getitem:  # Unlike the other operators, it arrives untyped.
            function = self.resolve_value_type(function)
        if isinstance(function, _CachingFunction):
            return function.get_call_type(self, *arguments)
        return super()._resolve_user_function_type(function, *arguments)


class _Lower(lowering.Lower):
    """Keeps arrays and tuples off the stack. LLVM splits each copy of one into its fields, and then removes them."""

    def _find_singly_assigned_variable(self) -> None:
        """Select the variables that need no stack slot: those whose only assignment dominates their uses."""
        labels_by_name = defaultdict(list)
        for label, block in self.blocks.items():
            for assignment in block.find_insts(ir.Assign):
                labels_by_name[assignment.target.name].append(label)
        names = {name for name, labels in labels_by_name.items() if len(labels) == 1}
        lifetime = self.func_ir.variable_lifetime
        dominators = lifetime.cfg.dominators()
        for label, used_names in lifetime.usedefs.usemap.items():
            for name in used_names & names:
                [defining_label] = labels_by_name[name]
                if defining_label >= label or defining_label not in dominators[label]:  # Blocks are lowered in order.
                    names.remove(name)
        self._singly_assigned_vars, self._blk_local_varmap = names, {}

    def lower_getitem(
        self, result_type: NumbaType, expression: ir.Expr, array: ir.Var, index: ir.Var, signature: Signature
    ) -> Value:
        from numba.np import arrayobj  # Slow to import, and needed only to compile.

        if (operands := self._load_element_operands(array, index, signature)) is None:
            return super().lower_getitem(result_type, expression, array, index, signature)
        element = arrayobj._getitem_array_generic(self.context, self.builder, signature.return_type, *operands)
        return self.context.cast(self.builder, element, signature.return_type, result_type)

    def lower_setitem(self, array: ir.Var, index: ir.Var, value: ir.Var, signature: Signature) -> None:
        from numba.np import arrayobj

        if (operands := self._load_element_operands(array, index, signature)) is None:
            return super().lower_setitem(array, index, value, signature)
        context, builder, (array_type, _, value_type) = self.context, self.builder, signature.args
        pointer, *_ = arrayobj.basic_indexing(context, builder, *operands, context.enable_boundscheck)
        element = context.cast(builder, self._load_as(value, value_type), value_type, array_type.dtype)
        arrayobj.store_item(context, builder, array_type, element, pointer)

    def _load_element_operands(
        self, array: ir.Var, index: ir.Var, signature: Signature
    ) -> tuple[NumbaType, ArrayFields, Sequence[NumbaType], Values] | None:
        """Return the operands of an access to one element of an array, or None for any other subscript."""
        array_type, index_type = signature.args[:2]
        is_tuple = isinstance(index_type, types.BaseTuple)
        index_types = index_type.types if is_tuple else [index_type]
        if type(array_type) is not types.Array or len(index_types) != array_type.ndim:
            return None
        if not all(isinstance(each, types.Integer) for each in index_types):
            return None
        fields = ArrayFields(self.context, self.builder, array_type, self._load_as(array, array_type))
        index_value = self._load_as(index, index_type)
        indices = cgutils.unpack_tuple(self.builder, index_value, len(index_types)) if is_tuple else [index_value]
        return array_type, fields, index_types, indices

    def _load_as(self, variable: ir.Var, value_type: NumbaType) -> Value:
        return self.context.cast(self.builder, self.loadvar(variable.name), self.typeof(variable.name), value_type)


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _LoweringPass(typed_passes.BaseNativeLowering):
    _name: Any = "sapwood_lowering"
    lowering_class = _Lower


class Compiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        if not (self.state.flags.nrt or self.state.func_id.modname.startswith("numba.")):
            pipeline.passes = [
                (_LoweringPass if step is typed_passes.NativeLowering else step, description)
                for step, description in pipeline.passes
                if step.name() not in UNUSED_PASSES
            ]
            pipeline.finalize()
        return [pipeline]
