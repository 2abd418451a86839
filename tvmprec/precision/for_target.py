"""A plan is the same for every target. These leave out what one of them would not gain from."""

from dataclasses import replace

from .layers import Layers, Role
from .plan import LayerPlan, Plan

_UNCHECKED = "without samples, fp16 activations could overflow"


def with_only_weights_in_fp16(layers: Layers, plan: Plan) -> Plan:
    """For a CPU that multiplies in fp32 anyway, so that fp16 activations would gain little."""
    entries = dict(plan.layers)
    for name, entry in plan.layers.items():
        if entry.precision != "fp16" or name not in layers or layers[name].role is Role.TABLE:
            continue
        has_weights = layers[name].product is not None
        entries[name] = (
            replace(entry, weights_only=True) if has_weights else LayerPlan("fp32", _UNCHECKED)
        )
    return replace(plan, layers=entries)


def with_attention_in_fp32(plan: Plan) -> Plan:
    exact = LayerPlan("fp32", "this target runs attention in fp32")
    return replace(plan, layers={n: exact if x.scales_heads else x for n, x in plan.layers.items()})


def without_groups(plan: Plan) -> Plan:
    exact = LayerPlan("fp32", "this target has no kernel for weights in groups")
    layers = {name: exact if x.scales_groups else x for name, x in plan.layers.items()}
    return replace(plan, layers=layers)
