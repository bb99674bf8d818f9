"""Runs the PTX that we generate on NumPy arrays, a warp at a time, so that the GPU kernels are tested without a GPU.

It is stricter than a card: it refuses an access out of bounds or misaligned, a branch that splits a warp, a second
write to one place, and a register that was never written. Outputs start as NaN.
"""

import functools
import operator
import re

import jax
import numpy as np

LANES = np.arange(32, dtype=np.uint32)
TYPES = {"u32": np.uint32, "b32": np.uint32, "u64": np.uint64, "f32": np.float32, "f64": np.float64, "pred": np.bool_}
ARRAY_SPACING = 1 << 40  # bytes between the addresses given to the arrays
OPERATIONS = {
    "mov": np.copy,
    "cvta.to.global": np.copy,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mul.lo": operator.mul,
    "min": np.minimum,
    "and": operator.and_,
    "shl": operator.lshift,
    "sqrt.rn": np.sqrt,
    "rcp.rn": np.reciprocal,
    "setp.lt": operator.lt,
    "setp.ne": operator.ne,
    "selp": lambda chosen, otherwise, condition: np.where(condition, chosen, otherwise),
    "mad.wide": lambda a, b, base: a.astype(np.uint64) * b + base,
    "cvt.rzi.u32": lambda a: np.nan_to_num(a).astype(float).clip(0, 2**32 - 1).astype(np.uint32),
    "bfind": lambda a: (np.frexp(a)[1] - 1).astype(np.uint32),
    "vote.sync.ballot": lambda condition, _: np.full(32, (1 << LANES[condition]).sum(), np.uint32),
    "shfl.sync.idx": lambda value, lane, *_: value[lane],
    "shfl.sync.bfly": lambda value, distance, *_: value[LANES ^ distance],
}


def launch(source, tasks, slabs, inputs, outputs):
    """Stands in for `ptx.launch`."""

    def run(*words):
        arrays = [np.array(array).ravel().view(given.dtype) for array, given in zip(words, operands, strict=True)]
        arrays += [np.full(output.size, np.nan, output.dtype) for output in outputs]
        written = [np.zeros(array.size, bool) for array in arrays]
        instructions, labels, constants, warps = decode(source.text)
        for task, slab in np.ndindex(-(-tasks // warps) * warps, slabs):
            special = {"%tid.y": task % warps, "%ctaid.x": task // warps, "%ctaid.y": slab}
            registers = {name: np.full(32, value, np.uint32) for name, value in special.items()}
            with np.errstate(all="ignore"):
                run_warp(instructions, labels, {**constants, **registers, "%tid.x": LANES}, arrays, written)
        return [
            array.view(np.uint32).reshape(shape.shape)
            for array, shape in zip(arrays[len(words) :], shapes, strict=True)
        ]

    # Arrays cross as 32-bit words, because a callback may run on a thread where JAX would round float64.
    as_words = functools.partial(jax.lax.bitcast_convert_type, new_dtype=np.uint32)
    operands = [inputs[name] for name in source.arrays[: -len(outputs)]]
    shapes = [jax.eval_shape(as_words, output) for output in outputs]
    results = jax.pure_callback(run, shapes, *map(as_words, operands))
    return [jax.lax.bitcast_convert_type(words, output.dtype) for words, output in zip(results, outputs, strict=True)]


@functools.cache
def decode(text):
    instructions, labels = [], {}
    parameters = re.findall(r"\.param \.u64 (\w+)", text)
    constants = {name: np.full(32, i * ARRAY_SPACING, np.uint64) for i, name in enumerate(parameters)}
    for line in text[text.index("\n{") + 2 : text.rindex("ret;")].split("\n"):
        words = re.findall(r"[@!%\w.]+", line)
        if line.endswith(":"):
            labels[words[0]] = len(instructions)
        elif words and words[0] != ".reg":
            guard = words.pop(0)[1:] if words[0].startswith("@") else None
            opcode, _, kind = words.pop(0).rpartition(".")
            for word in words:
                if word[0].isdigit():
                    constants[word] = constant(word)
            instructions.append((guard, opcode, TYPES.get(kind), words))
    return instructions, labels, constants, int(re.search(r"\.reqntid 32, (\d+)", text)[1])


def constant(word):
    if word[:2] in ("0f", "0d"):
        return np.full(32, np.frombuffer(bytes.fromhex(word[2:]), ">f4" if word[1] == "f" else ">f8")[0])
    return np.full(32, int(word), np.uint32)


def run_warp(instructions, labels, registers, arrays, written):
    def locate(base, offset, kind, count=1):
        array, byte = divmod(registers[base] + registers[offset], ARRAY_SPACING)
        size = np.dtype(kind).itemsize
        assert (array == array[0]).all() and not (byte % (size * count)).any()
        assert arrays[array[0]].itemsize == size
        return array[0], byte // size

    position = 0
    while position < len(instructions):
        guard, opcode, kind, words = instructions[position]
        position += 1
        if opcode == "mov" and len(words) == 3:  # a float64 to or from its halves
            if words[0].startswith("%d"):
                registers[words[0]] = np.stack([registers[word] for word in words[1:]], axis=1).view(np.float64)[:, 0]
            else:
                registers[words[0]], registers[words[1]] = registers[words[2]].view(np.uint32).reshape(32, 2).T
        elif opcode in OPERATIONS:
            registers[words[0]] = OPERATIONS[opcode](*[registers[word] for word in words[1:]])
        elif opcode == "bra":
            stay = registers[guard[1:]] if guard else np.zeros(32, bool)
            assert (stay == stay[0]).all()
            position = position if stay[0] else labels[words[0]]
        elif opcode == "ld.param":
            registers[words[0]] = registers[words[1]]
        elif opcode.startswith("ld.global"):
            array, index = locate(*words[-2:], kind, len(words) - 2)
            for i, name in enumerate(words[:-2]):
                registers[name] = arrays[array].view(kind)[index + i]
        else:
            assert opcode == "st.global"
            array, index = locate(*words[:2], kind)
            lanes = registers[guard] if guard else slice(None)
            assert not written[array][index[lanes]].any() and len(set(index[lanes])) == len(index[lanes])
            written[array][index[lanes]] = True
            arrays[array].view(kind)[index[lanes]] = registers[words[2]][lanes]
