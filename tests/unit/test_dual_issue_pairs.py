"""Which of RDNA3's dual-issue pairs get a wait in front of them."""

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize(
    ("pair", "is_exposed"),
    [
        ("mul_f32 v0, v4, v9 :: v_dual_mul_f32 v1, v6, v10", True),
        ("mul_f32 v0, v4, v9 :: v_dual_add_f32 v1, v5, v11 ; a comment on v2", True),
        ("mov_b32 v0, v13 :: v_dual_mov_b32 v1, v3", True),
        ("fmamk_f32 v0, v4, 0x3fb8aa3b, v8 :: v_dual_mul_f32 v1, s4, v10", True),
        ("fmaak_f32 v0, v4, v8, 0x3fb8aa3b :: v_dual_sub_f32 v1, 1.0, v2", True),
        ("mul_f32 v0, v4, v9 :: v_dual_mul_f32 v1, v5, v10", False),
        ("mul_f32 v0, v4, v9 :: v_dual_mul_f32 v1, v4, v9", False),
        ("mul_f32 v0, v4, v9 :: v_dual_mul_f32 v1, v7, v6", False),
        ("mov_b32 v0, s4 :: v_dual_and_b32 v1, v6, v8", False),
        ("mov_b32 v0, 0 :: v_dual_mov_b32 v1, vcc_lo", False),
    ],
)
def test_which_pairs_get_a_wait(pair, is_exposed):
    from torchattn_ops.core.dual_issue import WAIT, with_waits

    before, line = "\tv_exp_f32_e32 v4, v4\n", f"\tv_dual_{pair}\n"
    expected = before + f"\t{WAIT}\n" * is_exposed + line
    assert with_waits(before + line) == expected == with_waits(expected)
