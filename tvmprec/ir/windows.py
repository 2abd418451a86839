"""Convolutions and pools of any rank, as one family."""

from tvm import ir, relax

from .graph import Expr

_AXES = {1: "W", 2: "HW", 3: "DHW"}


def attributes_of(call: ir.Call) -> dict[str, object]:
    """The keyword arguments that rebuild a convolution or pool, apart from its layouts."""
    is_conv = hasattr(call.attrs, "groups")
    names = ["strides", "padding", "dilation", *([] if is_conv else ["pool_size"])]
    values: dict[str, object] = {name: tuple(map(int, getattr(call.attrs, name))) for name in names}
    if is_conv:
        return values | {"groups": int(call.attrs.groups)}
    return values | {name: getattr(call.attrs, name) for name in ("ceil_mode", "count_include_pad")}


def channels_first(call: ir.Call) -> bool:
    is_conv = hasattr(call.attrs, "groups")
    return str(call.attrs.data_layout if is_conv else call.attrs.layout).startswith("NC")


def channels_last_call(call: ir.Call, operands: list[Expr], **changes: object) -> Expr:
    attributes, axes = attributes_of(call) | changes, _AXES[len(call.attrs.strides)]
    if "groups" in attributes:
        attributes |= {"data_layout": f"N{axes}C", "kernel_layout": f"O{axes}I"}
    else:
        attributes["layout"] = f"N{axes}C"
    return getattr(relax.op.nn, call.op.name.rpartition(".")[2])(*operands, **attributes)
