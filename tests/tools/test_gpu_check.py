"""Tests the HLO parser, the checks and the lowering of `make gpu-check`, without CUDA."""

import jax
import pytest

from lgffn_jax.compute.devices import DeviceMesh
from tools.gpu_check.checks import iter_check_failures
from tools.gpu_check.hlo import HloProgram
from tools.gpu_check.lowering import CHECK_CASES, lower_step

# A minimal module in the format of XLA's output.
HLO_TEMPLATE = """HloModule jit_step, is_scheduled=true

%transpose_kernel (a: f32[3,3,64,64]) -> f32[64,3,3,64] {
  %a = f32[3,3,64,64]{3,2,1,0} parameter(0)
  ROOT %t = f32[64,3,3,64]{3,2,1,0} transpose(%a), dimensions={3,0,1,2}
}

%transpose_and_convert (b: f32[3,3,64,64]) -> bf16[64,3,3,64] {
  %b = f32[3,3,64,64]{3,2,1,0} parameter(0)
  %u = f32[64,3,3,64]{3,2,1,0} transpose(%b), dimensions={3,0,1,2}
  ROOT %c = bf16[64,3,3,64]{3,2,1,0} convert(%u)
}

%convolve (p: bf16[4,5,5,64], q: bf16[64,3,3,64]) -> bf16[4,5,5,64] {
  %p = bf16[4,5,5,64]{3,2,1,0} parameter(0)
  %q = bf16[64,3,3,64]{3,2,1,0} parameter(1)
  ROOT %fprop = bf16[4,5,5,64]{3,2,1,0} convolution(%p, %q), window={size=3x3 pad=1_1x1_1}
}

%body (i: s32[]) -> s32[] {
  %i = s32[] parameter(0)
  ROOT %next = s32[] add(%i, %i)
}

ENTRY %main (w: f32[3,3,64,64], x: bf16[4,5,5,64], y: f32[4,5,5,64]) -> f32[64] {
  %w = f32[3,3,64,64]{3,2,1,0} parameter(0)
  %x = bf16[4,5,5,64]{3,2,1,0} parameter(1)
  %y = f32[4,5,5,64]{3,2,1,0} parameter(2)
  %sums = f32[64]{0} constant({...})
  %zero = s32[] constant(0)
  %exact = f32[64,3,3,64]{3,2,1,0} fusion(%w), kind=kInput, calls=%transpose_kernel
  %rounded = bf16[64,3,3,64]{3,2,1,0} fusion(%w), kind=kInput, calls=%transpose_and_convert
  %conv.1 = (bf16[4,5,5,64]{3,2,1,0}, u8[0]{0}) custom-call(%x, %rounded), CONVOLUTION
  %conv.2 = (f32[4,5,5,64]{3,2,1,0}, u8[0]{0}) custom-call(%y, %exact), CONVOLUTION
  %conv.3 = (f32[4,5,5,64]{3,2,1,0}, u8[0]{0}) custom-call(%y, %exact), CONVOLUTION, HIGHEST
  %conv.4 = bf16[4,5,5,64]{3,2,1,0} fusion(%x, %rounded), kind=kCustom, calls=%convolve
  %map = bf16[4,5,5,64]{3,2,1,0} get-tuple-element(%conv.1), index=0
  %rows = bf16[100,64]{1,0} bitcast(%map)
  %copy.1 = bf16[100,64]{0,1} copy(%rows)
  %loop = s32[] while(%zero), body=%body, backend_config={"known_trip_count":{"n":"5"}}
  %start = (f32[64]{0}, /*index=1*/f32[1]{0}) COLLECTIVE, channel_id=1
  ROOT %done = f32[64]{0} all-reduce-done(%start)
}
""".replace("CONVOLUTION", 'custom_call_target="__cudnn$convForward"').replace(
    "HIGHEST", "operand_precision={highest,highest}"
)
KERNEL_SIZE = 3 * 3 * 64 * 64
GRADIENT_ALL_REDUCE = "all-reduce-start(%sums, /*index=1*/%w)"


def parse_program(collective=GRADIENT_ALL_REDUCE):
    """Parses `HLO_TEMPLATE` with `collective` as its one collective instruction."""
    return HloProgram(HLO_TEMPLATE.replace("COLLECTIVE", collective))


def test_kernel_launches_skip_no_kernel_instructions_and_unroll_loops():
    names = [launch.name for launch in parse_program().kernel_launches]
    assert names == [
        *("exact", "rounded", "conv.1", "conv.2", "conv.3", "conv.4", "copy.1"),
        *["next"] * 5,
        "start",
    ]


def test_launches_are_classified_as_copies_convolutions_and_collectives():
    assert [launch.name for launch in parse_program().layout_copies] == ["exact", "copy.1"]
    assert parse_program().convolution_counts == {"bf16": 2, "f32": 1, "exact f32": 1}
    ((kind, arrays),) = parse_program().collectives
    assert (kind, [array.nbytes for array in arrays]) == ("all-reduce", [4 * 64, 4 * KERNEL_SIZE])


def test_gradient_all_reduce_passes_if_step_fits_in_memory():
    collectives = parse_program().collectives
    assert not list(iter_check_failures(collectives, 10**9, 10**9, [KERNEL_SIZE]))
    (failure,) = iter_check_failures(collectives, 2 * 10**9, 10**9, [KERNEL_SIZE])
    assert "2.0 GB of 1.0" in failure


@pytest.mark.parametrize(
    ("collective", "gradient_sizes", "expected_message"),
    [
        ("all-gather-start(%map)", [KERNEL_SIZE], "bf16[4, 5, 5, 64] crosses devices: all-gather"),
        ("all-to-all(%rows)", [KERNEL_SIZE], "bf16[100, 64] crosses devices: all-to-all"),
        ("collective-permute-start(%y)", [KERNEL_SIZE], "crosses devices: collective-permute"),
        (
            "all-reduce-start(%w, %map)",
            [KERNEL_SIZE],
            "bf16[4, 5, 5, 64] crosses devices: all-reduce",
        ),
        ("all-gather-start(%w)", [KERNEL_SIZE], "f32[3, 3, 64, 64] crosses"),
        ("all-reduce-start(%w, %exact)", [KERNEL_SIZE], "all-reduces 73,728 elements"),
        (GRADIENT_ALL_REDUCE, [], "f32[3, 3, 64, 64] crosses"),
    ],
)
def test_large_non_gradient_collective_fails(collective, gradient_sizes, expected_message):
    (failure,) = iter_check_failures(
        parse_program(collective).collectives,
        memory_bytes=0,
        usable_memory_bytes=1,
        gradient_sizes=gradient_sizes,
    )
    assert expected_message in failure


@pytest.mark.parametrize("step_name", ["training", "evaluation", "prediction"])
def test_lower_step_builds_each_step(step_name, tmp_path):
    """Lowers a one-stage model for the CPU, to catch package changes that break the tool."""
    config_path = tmp_path / "narrow.py"
    config_path.write_text(
        "from lgffn_jax.config import load_config\n"
        "def get_config():\n"
        "    return load_config('finetune:resnet18', {'model.widths': '8'})\n"
    )
    case = next(case for case in CHECK_CASES if case.step_name == step_name)
    case = case._replace(config_name=str(config_path))
    lowered, gradient_sizes, _ = lower_step(case, DeviceMesh(jax.devices()[:1]))
    assert "x160x160x3xui8" in lowered.as_text()
    assert bool(gradient_sizes) == (step_name == "training")
