"""The arithmetic of the benchmarks, and the GPU kit's time limits."""

import time
import unittest

from bench import timing
from bench.machine_code.assembly import CHIPS, Code, read_amd, read_sass
from jobs import Job, run_jobs

SASS = """
        /*0000*/       S2R R2, SR_TID.X ;
        /*0010*/  @!P0 LDG.E.128 R4, desc[UR6][R2.64] ;
        /*0020*/       LDG.E.U16.CONSTANT R8, desc[UR6][R2.64+0x200] ;
        /*0030*/       UMOV UR4, 0x400 ;
        /*0040*/       LDG.E R9, desc[UR6][R2.64+0x400] ;
.L_x_2:
        /*0050*/       FMNMX R10, R7.reuse, R2, !PT ;
        /*0060*/       LDG.E.64 R12, desc[UR6][R2.64+0x600] ;
        /*0070*/       SHFL.BFLY PT, R11, R10, 0x10, 0x1f ;
        /*0080*/       BAR.SYNC.DEFER_BLOCKING 0x0 ;
        /*0090*/   @P0 EXIT ;
        /*00a0*/       EXIT ;
.L_x_0:
        /*00b0*/       BRA `(.L_x_0);
        /*00c0*/       NOP;
"""
USAGE = "REG:22 STACK:8 SHARED:1040 LOCAL:0 CONSTANT[0]:560"

AMD = """
kernel:                           ; @kernel
\ts_load_dwordx2 s[2:3], s[0:1], 0x0
\ts_branch .LBB0_0
\t.p2align\t8
.LBB0_0:
\t.loc 1 2 3
\tglobal_load_dwordx4 v[0:3], v4, s[2:3]
\ts_waitcnt lgkmcnt(0)
\tbuffer_load_ushort v5, v6, s[12:15], 0 offen
\ts_waitcnt vmcnt(1)
\tglobal_load_dword v7, v4, s[2:3]
\tv_add_f32_dpp v4, v4, v4 row_shr:8 row_mask:0xf
\tds_bpermute_b32 v1, v2, v3
\tv_readlane_b32 s0, v4, 63
\ts_barrier ; a comment
\ts_endpgm
\t.amdhsa_kernel kernel
    .group_segment_fixed_size: 32
    .private_segment_fixed_size: 4
    .vgpr_count:     26
"""


class AssemblyTest(unittest.TestCase):
    def test_counts_sass_up_to_the_last_exit(self) -> None:
        self.assertEqual(read_sass(SASS, USAGE), Code(11, 1, 1, 22, False, 22, 16, 8))

    def test_counts_amd_assembly_past_the_preload_prologue(self) -> None:
        self.assertEqual(read_amd(AMD), Code(10, 3, 1, 18, False, 26, 32, 4))

    def test_notices_loops(self) -> None:
        self.assertTrue(read_sass(SASS.replace("@P0 EXIT", "@P0 BRA `(.L_x_2)"), USAGE).has_loop)
        self.assertTrue(read_amd(AMD.replace("s_barrier", "s_cbranch_scc1 .LBB0_0")).has_loop)

    def test_occupancy_follows_the_scarcest_resource(self) -> None:
        for arch, threads, registers, shared, blocks in [
            ("sm_90", 256, 32, 0, 8),
            ("sm_90", 256, 33, 0, 6),
            ("sm_90", 32, 16, 0, 32),
            ("sm_90", 128, 32, 57 << 10, 3),
            ("gfx942", 256, 64, 0, 8),
            ("gfx942", 256, 65, 0, 7),
            ("gfx942", 64, 8, 0, 32),
            ("gfx942", 256, 8, 20_000, 3),
        ]:
            self.assertEqual(CHIPS[arch].resident_blocks(threads, registers, shared), blocks)


class TimingTest(unittest.TestCase):
    def test_rounds_rotate_the_candidates(self) -> None:
        order: list[str] = []
        calls = {"a": lambda: order.append("a"), "b": lambda: order.append("b")}
        times = timing.interleave(calls, 2, lambda call: float(call() is None) * len(order))
        self.assertEqual(times, {"a": [1, 4], "b": [2, 3]})

    def test_a_peer_far_behind_another_leaves_but_we_never_do(self) -> None:
        costs = {"ours": 9.0, "best": 1.0, "close": 1.4, "slow": 2.0, "hopeless": 4.0}
        calls = {name: (lambda cost=cost: cost) for name, cost in costs.items()}
        times = timing.interleave(calls, 5, lambda call: call(), list(costs)[1:])
        self.assertEqual([len(turns) for turns in times.values()], [5, 5, 5, 2, 1])

    def test_speedup_is_over_the_fastest_peer_and_ignores_drift(self) -> None:
        times = {"ours": [1.0, 2.0, 4.0], "fast": [2.0, 4.0, 2.0], "slow": [9.0, 9.0, 90.0]}
        self.assertEqual(timing.speedup(times, "ours", ["slow", "fast"]), 2)


class JobsTest(unittest.TestCase):
    def test_reports_each_status_and_output(self) -> None:
        jobs = [Job(["sh", "-c", "echo $WORD; exit 3"], {"WORD": "hello"}), Job(["/absent"])]
        first, second = run_jobs(jobs, 1, time.monotonic() + 600)
        self.assertEqual(first[1:], (3, "hello\n"))
        self.assertEqual(second[1], 127)

    def test_ends_jobs_at_the_deadline(self) -> None:
        ended = run_jobs([Job(["sleep", "600"]), Job(["true"])], 1, time.monotonic() + 0.2)
        self.assertEqual([status for _, status, _ in ended], [None, None])


class UntilClearTest(unittest.TestCase):
    def measure(self, *batches: list[float]) -> list[float]:
        """Each batch is the other candidate's times, beside ours of 1."""
        left = iter(batches)
        times = timing.until_clear(lambda: {"us": [1.0] * 9, "them": next(left)}, "us", "them", 1)
        return times["them"]

    def test_a_clear_result_takes_one_batch(self) -> None:
        self.assertEqual(len(self.measure([0.5, *[1.1] * 8])), 9)

    def test_a_wide_miss_is_measured_twice(self) -> None:
        self.assertEqual(len(self.measure([0.5] * 9, [0.5] * 9)), 18)

    def test_a_doubtful_result_keeps_all_its_rounds(self) -> None:
        noisy, steady = [0.9] * 3 + [1.1] * 6, [1.1] * 9
        self.assertEqual(self.measure(noisy, steady), noisy + steady)
        self.assertEqual(len(self.measure(*[[0.95] * 9] * 6)), 9 * timing.MOST_BATCHES)


if __name__ == "__main__":
    unittest.main()
