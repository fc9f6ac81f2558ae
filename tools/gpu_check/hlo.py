"""Parses a compiled program's optimized HLO for its kernels, convolutions and collectives."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

NO_KERNEL_OPCODES = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
"""The opcodes that only refer to memory."""
COLLECTIVE_OPCODES = {
    "all-reduce",
    "all-gather",
    "all-to-all",
    "ragged-all-to-all",
    "reduce-scatter",
    "collective-permute",
    "collective-broadcast",
}
COMPUTATION_HEADER_PATTERN = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
INSTRUCTION_PATTERN = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*)")
ARRAY_TYPE_PATTERN = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")


class Array(NamedTuple):
    """An array's HLO element type, such as "bf16", and its shape."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size in bytes, at one byte per `pred`."""
        bit_width = re.search(r"\d+", self.dtype)
        return self.size * (int(bit_width[0]) // 8 if bit_width else 1)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Instruction(NamedTuple):
    """One line of an HLO computation."""

    name: str
    outputs: list[Array]
    opcode: str
    argument_text: str
    """The unparsed operands and attributes."""

    @property
    def operand_names(self) -> list[str]:
        """The names of the instructions that produce the operands."""
        return re.findall(r"%([\w.-]+)", self.argument_text.partition(")")[0])

    def get_called_computations(self, *attributes: str) -> list[str]:
        """Returns the names of the computations in `attributes`, such as "body" or "calls"."""
        return re.findall(rf"\b(?:{'|'.join(attributes)})=%([\w.-]+)", self.argument_text)


class Collective(NamedTuple):
    """A communication operation between devices."""

    kind: str
    arrays: list[Array]
    """The operands that one device contributes."""


class HloProgram:
    """An HLO module, parsed from its text."""

    def __init__(self, hlo_text: str) -> None:
        self._computations: dict[str, list[Instruction]] = {}
        for line in hlo_text.splitlines():
            if header_match := COMPUTATION_HEADER_PATTERN.match(line):
                entry_keyword, computation_name = header_match.groups()
                instructions = self._computations[computation_name] = []
                if entry_keyword:
                    self._entry_name = computation_name
            elif instruction_match := INSTRUCTION_PATTERN.match(line):
                name, output_types, opcode, argument_text = instruction_match.groups()
                outputs = [
                    Array(dtype, tuple(map(int, re.findall(r"\d+", dimensions))))
                    for dtype, dimensions in ARRAY_TYPE_PATTERN.findall(output_types)
                ]
                instructions.append(Instruction(name, outputs, opcode, argument_text))
        self._instructions_by_name = {
            instruction.name: instruction
            for computation in self._computations.values()
            for instruction in computation
        }

    @property
    def kernel_launches(self) -> list[Instruction]:
        """Each fusion, library call, copy and collective in one execution of the program."""
        return list(self._iter_launches(self._entry_name))

    def _iter_launches(self, computation_name: str) -> Iterator[Instruction]:
        """Yields a computation's kernel launches, following calls and unrolling loops."""
        for instruction in self._computations[computation_name]:
            opcode = instruction.opcode
            if opcode == "while":
                match = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.argument_text)
                trip_count = int(match[1]) if match else 1
                for body_name in instruction.get_called_computations("body") * trip_count:
                    yield from self._iter_launches(body_name)
            elif opcode in ("call", "async-start"):
                (callee_name,) = instruction.get_called_computations("to_apply", "calls")
                yield from self._iter_launches(callee_name)
            # The `-done` half of an asynchronous pair only waits.
            elif opcode not in NO_KERNEL_OPCODES and not opcode.endswith("-done"):
                yield instruction

    @property
    def layout_copies(self) -> list[Instruction]:
        """The launches that compute nothing, and only copy or transpose an array."""
        return [launch for launch in self.kernel_launches if self._is_layout_copy(launch)]

    def _is_layout_copy(self, launch: Instruction) -> bool:
        instructions = self._get_fused_instructions(launch) or [launch]
        opcodes = {instruction.opcode for instruction in instructions} - NO_KERNEL_OPCODES
        return bool(opcodes) and opcodes <= {"copy", "transpose"}

    @property
    def convolution_counts(self) -> collections.Counter[str]:
        """The number of convolutions by precision.

        A GPU with tensor cores may round "f32" to TF32, but not "exact f32".
        """

        def get_precision(convolution: Instruction) -> str:
            """Returns the input dtype, or "exact f32" for float32 at the highest precision."""
            dtype = self._get_array(convolution.operand_names[0]).dtype
            is_exact = dtype == "f32" and "highest" in convolution.argument_text
            return f"exact {dtype}" if is_exact else dtype

        # cuDNN runs both the custom calls that name it and the fusions that contain a convolution.
        launches = self.kernel_launches
        convolutions = [launch for launch in launches if '"__cudnn$conv' in launch.argument_text]
        convolutions += [
            instruction
            for launch in launches
            for instruction in self._get_fused_instructions(launch)
            if instruction.opcode == "convolution"
        ]
        return collections.Counter(map(get_precision, convolutions))

    @property
    def collectives(self) -> list[Collective]:
        """The collectives in one execution of the program, synchronous or asynchronous."""
        collectives = []
        for launch in self.kernel_launches:
            kind = launch.opcode.removesuffix("-start")
            if kind in COLLECTIVE_OPCODES:
                arrays = [self._get_array(name) for name in launch.operand_names]
                collectives.append(Collective(kind, arrays))
        return collectives

    def _get_array(self, instruction_name: str) -> Array:
        """Returns the first output of the named instruction."""
        return self._instructions_by_name[instruction_name].outputs[0]

    def _get_fused_instructions(self, launch: Instruction) -> list[Instruction]:
        """Returns the instructions inside a fusion, or none for any other launch."""
        return [
            instruction
            for name in launch.get_called_computations("calls")
            for instruction in self._computations[name]
        ]
