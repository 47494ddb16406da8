"""The one path that every op takes: choose the precision, cast, execute, record."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from amp import backends
from amp.base.devices import may_share_memory, on_device
from amp.base.errors import DeviceError
from amp.base.formats import FLOAT32, NARROW, Array, is_inexact, widened
from amp.base.sites import caller
from amp.ir.graph import Node
from amp.policy.policy import entries_at
from amp.policy.rule import Decision, Reason
from amp.primitives import Kind, Primitive
from amp.primitives.elementwise import cast
from amp.primitives.movement import transpose
from amp.primitives.tf32 import IN_TF32
from amp.tracing.context import OBSERVERS, OUTSIDE, REGION, Call, Region, setting
from amp.tracing.term import Scalar, Term, constant, is_host_float
from amp.tracing.tracer import Origin, Tracer, term_of

_MOVED = Decision(None, (), Reason.NONE)


def bind(op: Primitive, *operands: Array, **attrs: Any) -> Array:
    """Run `op`. In traced code the result is a tracer, and elsewhere a plain array."""
    region = REGION.get() or _inherited_region(operands)
    terms = list(map(term_of, operands))
    if op.kind is Kind.MOVEMENT:
        return _move(op, operands, terms, attrs, region)
    decision = choose(op, terms, region)
    if region.call.mixes_devices:
        _refuse_host_arguments(op, operands, terms)
    if region.tf32 and _takes_tf32(decision, region):
        op = IN_TF32.get(op, op)
    for position, dtype in decision.casts:
        terms[position] = convert(terms[position], dtype, region, Reason.OPERAND, op)
    term = _execute(op, terms, attrs, decision, region)
    return term.data if region is OUTSIDE else Tracer(term, region)


Tracer.__amp_bind__ = staticmethod(bind)


def bind_as(dtype: np.dtype | None, op: Primitive, *operands: Array, **attrs: Any) -> Array:
    """Run `op` with a result dtype that was asked for, whatever the policy says."""
    region = REGION.get() or _inherited_region(operands)
    terms = list(map(term_of, operands))
    term = _execute(op, terms, attrs, Decision(dtype, (), Reason.EXPLICIT), region, explicit=True)
    return term.data if region is OUTSIDE else Tracer(term, region)


def fused(op: Primitive, *operands: Array, **attrs: Any) -> Array:
    """A formula's value from one GPU kernel, or None if it is to run op by op."""
    region = REGION.get()
    if region is None or region.fixed is None or not on_device(term_of(operands[0]).data):
        return None
    terms = list(map(term_of, operands))
    if region.call.recording or OBSERVERS.get() or any(term.open_tapes() for term in terms):
        return None
    arrays = [term.data for term in terms]
    result = backends.of(arrays).run_fused(op, arrays, attrs, region.fixed)
    return None if result is None else Tracer(Term(result), region)


Tracer.__amp_fused__ = staticmethod(fused)


def choose(op: Primitive, terms: list[Term], region: Region) -> Decision:
    policy, at_site_entry = region.policy, False
    if policy is not None:
        for term in terms:
            if type(term) is Scalar and hasattr(term.data, "dtype"):
                _weaken_scalars(op, terms)
                break
        if policy.sites and (entries := entries_at(policy, op.listed_name, caller())):
            region.call.matched.update(entries)
            at_site_entry = True
    return region.choose(op, at_site_entry, *[term.operand for term in op.values(terms)])


def convert(
    term: Term, dtype: np.dtype, region: Region, reason: Reason, consumer: Primitive | None = None
) -> Term:
    """Cast a term, at most once in a call."""
    return _derive(term, dtype, cast, {}, Decision(dtype, (), reason, consumer), region)


def _execute(
    op: Primitive,
    terms: Sequence[Term],
    attrs: dict[str, Any],
    decision: Decision,
    region: Region,
    explicit: bool = False,
) -> Term:
    dtype, recording = decision.dtype, region.call.recording
    if recording is not None:
        out = recording.run(op, terms, attrs, dtype, region)
    elif op.kind is Kind.COMPOSITE and dtype is not None:
        out = Term(_run_composite(op, terms, attrs, dtype))
    else:
        arrays = [term.data for term in terms]
        out = Term(backends.of(arrays).run(op, arrays, attrs, dtype))
    if dtype in NARROW and op is not cast:
        region.call.low_ops += 1

    tapes = terms[0].tapes
    for term in terms:
        if term.tapes != tapes:
            tapes += tuple([tape for tape in term.tapes if tape not in tapes])
    if op.kind is Kind.MOVEMENT:
        out.borrowed = terms[0].borrowed and may_share_memory(out.data, terms[0].data)
    for tape in tapes:
        if tape.open and is_inexact(out.data.dtype):
            tape.record(op, terms, attrs, out, caller())

    if observers := OBSERVERS.get():
        step = region.backward_of
        node = Node(
            op,
            tuple(term.identity() for term in terms),
            attrs,
            out.identity(),
            step.site if step else caller(),
            explicit=explicit or (region.policy is None and op.kind is not Kind.MOVEMENT),
            backward_of=step and step.op,
            reason=f"gradient of {step.op}" if step else decision.explanation,
        )
        for observe in observers:
            observe(node, terms, out)
    return out


def _move(
    op: Primitive,
    operands: Sequence[Array],
    terms: list[Term],
    attrs: dict[str, Any],
    region: Region,
) -> Array:
    """Run a movement, and if it gives a view, tie that to the tracer that it is a view of."""
    source = operands[0]
    if op is transpose:
        term = _derive(terms[0], attrs["axes"], op, attrs, _MOVED, region)
    else:
        term = _execute(op, terms, attrs, _MOVED, region)
    if region is OUTSIDE or (type(source) is not Tracer and term.borrowed):
        return term.data
    result = Tracer(term, region)
    is_users = region.fixed is None and type(source) is Tracer  # our own rules write to no view
    if is_users and may_share_memory(term.data, terms[0].data):
        root = source.root
        recorded = region.call.recording is not None
        indices = tuple([Tracer(index, region) if recorded else index.data for index in terms[1:]])
        result.origin = Origin(op, source, indices, attrs, root, root._term)
    return result


def _derive(
    term: Term, key: Any, op: Primitive, attrs: dict[str, Any], decision: Decision, region: Region
) -> Term:
    # Between calls the user may write to an array, so nothing is kept from one to the next.
    if region is OUTSIDE:
        return _execute(op, (term,), attrs, decision, region)
    if term.derived is None:
        term.derived = {}
    key = (op, key, region.call)
    if key not in term.derived:
        term.derived[key] = _execute(op, (term,), attrs, decision, region)
    return term.derived[key]


def _run_composite(
    op: Primitive, terms: Sequence[Term], attrs: dict[str, Any], dtype: np.dtype
) -> Array:
    """Run the ops that it is made of in float32, unrecorded, and round the result once."""
    arrays = [term.data for term in terms]
    if on_device(arrays[0]):
        result = backends.of(arrays).run_fused(op, arrays, attrs, dtype)
        if result is not None:
            return result
    inside = Region(Call(), fixed=widened(dtype), tf32=op.tf32)
    with setting(REGION, inside), setting(OBSERVERS, ()):
        operands = [Tracer(Term(x), inside) if hasattr(x, "dtype") else x for x in arrays]
        result = op.reference(*operands, **attrs).term.data
    return result if result.dtype == dtype else backends.of([result]).run(cast, [result], {}, dtype)


def _takes_tf32(decision: Decision, region: Region) -> bool:
    """What a region or a site entry holds in float32 gets all of float32."""
    is_pinned = region.keep_fp32 or decision.reason is Reason.SITE_ENTRY
    return decision.dtype == FLOAT32 and region.call.allows_tf32 and not is_pinned


def _refuse_host_arguments(op: Primitive, operands: Sequence[Array], terms: list[Term]) -> None:
    """Constants are uploaded. Weights or a batch that stayed on the host are a mistake."""
    if any(on_device(term.data) for term in terms):
        for x, term in zip(operands, terms, strict=True):
            if type(x) is Tracer and is_host_float(term.data):
                problem = f"the operands of {op} are on different devices, a GPU and the host"
                remedy = f"Move the {term.identity().type} argument with cupy.asarray."
                raise DeviceError(caller().explain(problem, remedy))


def _weaken_scalars(op: Primitive, terms: list[Term]) -> None:
    """Under autocast a NumPy scalar beside a float counts as a Python number would."""
    values = op.values(terms)
    scalars = [position for position, term in enumerate(values) if type(term) is Scalar]
    if len(scalars) < len(values) and any(is_inexact(term.dtype) for term in values):
        for position in scalars:
            terms[position] = constant(np.asarray(terms[position].data).item())


def _inherited_region(operands: Sequence[Array]) -> Region:
    for x in operands:
        if type(x) is Tracer and x.region.call.running:
            return x.current_region
    return OUTSIDE
