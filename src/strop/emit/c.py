"""The C dialect: freestanding C with the vector extensions that clang and GCC share."""

import math
from collections.abc import Sequence

from strop.emit.printer import Printer
from strop.schedule.loops import Function, Let, Prefetch, Read, Variable, Write, buffer_name

FEW_WEIGHTS = 1 << 18  # packing so few takes less time than optimising the code that does it
_SCALARS = {"float32": "float", "int32": "int32", "int64": "int64", "bool": "int32"}
_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "shift_left": "<<"},
    **{"logical_and": "&", "logical_or": "|"},
}
_COMPARISONS = {"equal": "==", "less": "<", "less_equal": "<="}
_PRELUDE = """\
typedef __INT32_TYPE__ int32;
typedef __INT64_TYPE__ int64;
typedef __UINT32_TYPE__ unsigned_int32;
typedef __UINT64_TYPE__ unsigned_int64;
typedef __PTRDIFF_TYPE__ index;
#define VECTOR(type, n) \\
  typedef type type##x##n __attribute__((vector_size(n * sizeof(type)), aligned(4)))
#define WIDTH(n) VECTOR(float, n); VECTOR(int32, n); VECTOR(int64, n); \\
  VECTOR(unsigned_int32, n); VECTOR(unsigned_int64, n)
#ifdef __clang__
#define UNOPTIMISED __attribute__((optnone))
#else
#define UNOPTIMISED
#endif
#define BITS(to, from, x) ((union { from a; to b; }){x}.b)
"""
# Only x86 is short of registers, and reorders well enough at run time to lose nothing.
_PIN = """\
#ifdef {feature}
#define PIN(x) __asm__ volatile("" : "+v"(x))
#else
#define PIN(x)
#endif
"""
_X86_FEATURES = {4: "__SSE2__", 8: "__AVX__", 16: "__AVX512F__"}


class CPrinter(Printer):
    def __init__(self, lanes: int) -> None:
        super().__init__()
        self.lanes = lanes

    def prelude(self) -> str:
        widths = [f"WIDTH({2**power});" for power in range(1, self.lanes.bit_length())]
        return _PRELUDE + _PIN.format(feature=_X86_FEATURES[self.lanes]) + " ".join(widths)

    def pin(self, variable: Variable) -> str:
        is_native = variable.dtype == "float32" and variable.lanes > 1
        return f" PIN({variable.name});" if is_native else ""

    def type_of(self, dtype: str, lanes: int = 1) -> str:
        return _SCALARS[dtype] + (f"x{lanes}" if lanes > 1 else "")

    def element_of(self, dtype: str) -> str:
        return "unsigned char" if dtype == "bool" else _SCALARS[dtype]

    def function(self, name: str, function: Function) -> None:
        parameters = "void *const *buffers, void *scratch, int64 begin, int64 end"
        if function.is_prepare and function.stage.size <= FEW_WEIGHTS:
            self.line("UNOPTIMISED")
        with self.block(f"int32 {name}({parameters}, const void *services)"):
            for number, tensor in enumerate(function.buffers):
                element = self.element_of(tensor.dtype)
                self.line(f"{element} *{buffer_name(tensor)} = buffers[{number}];")
            for slot, (dtype, offset) in function.scratch.items():
                element = self.element_of(dtype)
                self.line(f"{element} *{slot} = ({element} *)((char *)scratch + {offset});")
            with self.block("for (index task = begin; task < end; task++)"):
                self.statements(function.body)
            self.line("return 0;")

    def prefetch(self, prefetch: Prefetch) -> str:
        return f"__builtin_prefetch({prefetch.pointer} + {prefetch.offset}, 0, 2);"

    def read(self, read: Read) -> str:
        result = read.result
        vector = self.type_of(result.dtype, result.lanes)
        if result.lanes == 1:
            element = f"{read.pointer}[{read.offset}]"
            return f"-({element} != 0)" if result.dtype == "bool" else element
        if read.count == result.lanes:
            return f"*({vector} *)({read.pointer} + {read.offset})"
        elements = (f"{read.pointer}[{read.offset + lane}]" for lane in range(read.count))
        return f"({vector}){{{', '.join(elements)}}}"

    def write(self, write: Write) -> None:
        value = write.value
        if value.lanes == 1:
            mask = " & 1" if value.dtype == "bool" else ""
            return self.line(f"{write.pointer}[{write.offset}] = {value.name}{mask};")
        done = 0
        while done < write.count:  # a part of a vector goes out in pieces of falling powers of two
            width = 1 << (write.count - done).bit_length() - 1
            piece = value.name
            if width == 1:
                piece += f"[{done}]"
            elif width < value.lanes:
                piece = _shuffle(piece, piece, range(done, done + width))
            address = f"{write.pointer} + {write.offset + done}"
            self.line(f"*({self.type_of(value.dtype, width)} *)({address}) = {piece};")
            done += width

    def expression(self, let: Let) -> str:
        result = let.result
        kind = self.type_of(result.dtype, result.lanes)
        values = [arg for arg in let.args if isinstance(arg, Variable)]
        numbers = [arg for arg in let.args if not isinstance(arg, Variable)]
        names = [value.name for value in values]
        if let.op == "const":
            return _literal(numbers[0], result.dtype)
        if let.op in ("splat", "pack"):
            return f"({kind}){{{', '.join(names * (result.lanes if let.op == 'splat' else 1))}}}"
        if let.op == "lane":
            return f"{names[0]}[{numbers[0]}]"
        if let.op == "shuffle":
            return _shuffle(names[0], names[1], numbers)
        if let.op in _INFIX:
            return self._infix(let.op, values[0], values[1])
        if let.op in _COMPARISONS:
            return self._mask(f"{names[0]} {_COMPARISONS[let.op]} {names[1]}", values[0])
        if let.op == "where":
            return self._select(*values)
        return self._unary(let.op, values[0], result)

    def _infix(self, op: str, a: Variable, b: Variable) -> str:
        if a.dtype in ("float32", "bool") or op == "div":
            return f"{a.name} {_INFIX[op]} {b.name}"
        # Signed overflow is undefined in C, where models expect it to wrap.
        kind = self.type_of(a.dtype, a.lanes)
        return f"({kind})((unsigned_{kind}){a.name} {_INFIX[op]} (unsigned_{kind}){b.name})"

    def _mask(self, comparison: str, like: Variable) -> str:
        if like.lanes == 1:
            return f"-({comparison})"
        return f"__builtin_convertvector({comparison}, {self.type_of('bool', like.lanes)})"

    def _select(self, mask: Variable, a: Variable, b: Variable) -> str:
        if mask.lanes == 1:
            return f"{mask.name} ? {a.name} : {b.name}"
        bits = self.type_of("int64" if a.dtype == "int64" else "int32", a.lanes)
        wide = f"__builtin_convertvector({mask.name}, {bits})" if a.dtype == "int64" else mask.name
        chosen = f"({wide} & ({bits}){a.name}) | (~{wide} & ({bits}){b.name})"
        return f"({self.type_of(a.dtype, a.lanes)})({chosen})"

    def _unary(self, op: str, x: Variable, result: Variable) -> str:
        kind, source = (self.type_of(value.dtype, x.lanes) for value in (result, x))
        if op == "neg":
            return f"-{x.name}" if x.dtype == "float32" else f"({kind})-(unsigned_{kind}){x.name}"
        if op == "logical_not":
            return f"~{x.name}"
        if op == "bits":
            return f"BITS({kind}, {source}, {x.name})"
        if op == "sqrt":
            lanes = [f"{x.name}[{lane}]" for lane in range(x.lanes)] if x.lanes > 1 else [x.name]
            return f"({kind}){{{', '.join(f'__builtin_sqrtf({lane})' for lane in lanes)}}}"
        assert op == "cast", op
        if result.dtype == "bool":
            return self._mask(f"{x.name} != 0", x)
        value = f"-{x.name}" if x.dtype == "bool" else x.name
        return f"__builtin_convertvector({value}, {kind})" if x.lanes > 1 else f"({kind}){value}"


def _shuffle(a: str, b: str, lanes: Sequence[float]) -> str:
    return f"__builtin_shufflevector({a}, {b}, {', '.join(map(str, lanes))})"


def _literal(value: float, dtype: str) -> str:
    if dtype == "bool":
        return "-1" if value else "0"
    if dtype != "float32":
        return f"({dtype}){int(value) % 2**64}ull" if value < -(2**31) else str(value)
    if math.isnan(value):
        return '__builtin_nanf("")'
    if math.isinf(value):
        return "-" * (value < 0) + "__builtin_inff()"
    return f"{value!r}f"
