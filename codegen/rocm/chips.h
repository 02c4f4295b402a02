// AMD's chips, and what each can do.
#pragma once

#include <cstdint>
#include <string_view>

namespace warpfold::codegen::rocm {

/// Chips that exchange values between lanes alike. A row is 16 lanes and a half is 32.
struct Family {
  int warp_size;        ///< By default.
  int other_warp_size;  ///< The same, if there is no choice.
  /// DPP can broadcast the end of a row and shift a whole wave. Otherwise it can flip any bits
  /// within a row, and v_permlane instructions swap rows and halves.
  bool crosses_rows;
  bool permutes_across_halves;  ///< Of ds_bpermute.
  /// The operand with which s_waitcnt waits for shared memory alone, or 0 where s_wait_dscnt does.
  int shared_wait;
};

/// The generation of a chip's matrix instructions: MFMA on CDNA, and WMMA on RDNA.
enum class MatrixCores : std::uint8_t { none, cdna2, cdna3, cdna4, rdna3, rdna4 };

/// What a SIMD holds, in waves of the family's usual size.
struct Simd {
  int waves;
  int registers;  ///< For each lane.
  int register_step;
};

inline constexpr Simd gcn_simd{10, 256, 4};
inline constexpr Simd cdna2_simd{8, 512, 8};
inline constexpr Simd rdna1_simd{20, 1024, 8};
inline constexpr Simd rdna2_simd{16, 1024, 16};
inline constexpr Simd large_simd{16, 1536, 24};

struct Chip {
  std::string_view arch;
  Family family;
  Simd simd;
  int compute_units;
  MatrixCores cores = MatrixCores::none;
  std::int64_t shared_bytes = 64 << 10;
};

inline constexpr Family gfx9{64, 64, true, true, 0xc07f};
/// Its wave64 mode is not offered: no instruction there moves a vector between the halves.
inline constexpr Family gfx10{32, 32, false, false, 0xc07f};
inline constexpr Family gfx11{32, 64, false, false, 0xfc07};
inline constexpr Family gfx12{32, 64, false, true, 0};

inline constexpr Chip chips[] = {{"gfx900", gfx9, gcn_simd, 64},
                                 {"gfx906", gfx9, gcn_simd, 60},
                                 {"gfx908", gfx9, gcn_simd, 120},
                                 {"gfx90a", gfx9, cdna2_simd, 110, MatrixCores::cdna2},
                                 {"gfx942", gfx9, cdna2_simd, 304, MatrixCores::cdna3},
                                 {"gfx950", gfx9, cdna2_simd, 256, MatrixCores::cdna4, 160 << 10},
                                 {"gfx1010", gfx10, rdna1_simd, 40},
                                 {"gfx1030", gfx10, rdna2_simd, 80},
                                 {"gfx1031", gfx10, rdna2_simd, 40},
                                 {"gfx1032", gfx10, rdna2_simd, 32},
                                 {"gfx1035", gfx10, rdna2_simd, 12},
                                 {"gfx1100", gfx11, large_simd, 96, MatrixCores::rdna3},
                                 {"gfx1101", gfx11, large_simd, 60, MatrixCores::rdna3},
                                 {"gfx1102", gfx11, rdna2_simd, 32, MatrixCores::rdna3},
                                 {"gfx1103", gfx11, rdna2_simd, 12, MatrixCores::rdna3},
                                 {"gfx1150", gfx11, rdna2_simd, 16, MatrixCores::rdna3},
                                 {"gfx1151", gfx11, large_simd, 40, MatrixCores::rdna3},
                                 {"gfx1200", gfx12, large_simd, 32, MatrixCores::rdna4},
                                 {"gfx1201", gfx12, large_simd, 64, MatrixCores::rdna4}};

}  // namespace warpfold::codegen::rocm
