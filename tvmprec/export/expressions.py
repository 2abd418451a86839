"""Extents as one C function, `rt_evaluate`."""

from ..ir.extents import Factor, Size, Symbol, is_fixed, symbols_in

# A value that the data decides may be any int64, and sums of such must not wrap.
_PRELUDE = """\
typedef __int128 wide;
static inline wide min(wide a, wide b) { return a < b ? a : b; }
static inline wide max(wide a, wide b) { return a > b ? a : b; }
static inline wide choose(wide test, wide a, wide b) { return test >= 0 ? a : b; }
static inline wide floordiv(wide a, wide b) {
  b = max(b, 1);
  if (a != (int64_t)a || b != (int64_t)b) return a / b - (a % b < 0);
  return (int64_t)a / (int64_t)b - ((int64_t)a % (int64_t)b < 0);
}
"""


class Expressions:
    """Numbers each distinct size, from 1."""

    def __init__(self) -> None:
        self._numbers: dict[Size, int] = {}

    def number(self, size: Size) -> int:
        return self._numbers.setdefault(size, len(self._numbers) + 1)

    @property
    def symbol_count(self) -> int:
        return max((x.number + 1 for x in symbols_in(self._numbers)), default=0)

    def source(self) -> str:
        if not self._numbers:
            return "int64_t rt_evaluate(rt_size size, const int64_t *sizes) { return 0; }"
        names: dict[Factor, str] = {}
        functions: list[str] = []

        def of_factor(factor: Factor) -> str:
            if isinstance(factor, Symbol):
                return f"(wide)s[{factor.number}]"
            if factor not in names:
                body = f"{factor.name}({', '.join(map(of, factor.arguments))})"
                names[factor] = f"f{len(names)}"
                functions.append(
                    f"static wide {names[factor]}(const int64_t *s) {{ return {body}; }}"
                )
            return f"{names[factor]}(s)"

        def of(size: Size) -> str:
            if is_fixed(size):
                high, low = divmod(size, 2**32)
                return str(size) if abs(size) < 2**62 else f"((wide){high} * {2**32} + {low})"
            return " + ".join(" * ".join([of(n), *map(of_factor, x)]) for x, n in size.terms)

        cases = [f"    case {at}: x = {of(size)}; break;" for size, at in self._numbers.items()]
        return "\n".join(
            [
                _PRELUDE,
                *functions,
                "int64_t rt_evaluate(rt_size size, const int64_t *s) {",
                "  wide x = 0;\n  switch (size) {",
                *cases,
                "  }\n  return max(INT64_MIN, min(x, INT64_MAX));\n}",
            ]
        )
