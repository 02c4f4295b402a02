#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace warpfold {

/// The type of one element or scalar.
struct DType {
  /// `index` is the type of loop variables and sizes: a signed integer that is taken never to
  /// overflow, so that the compiler may do algebra on it. Integer data wraps instead.
  enum class Kind : std::uint8_t {
    boolean,
    sint,
    uint,
    floating,
    bfloat,
    index,
    complex,
    e4m3,
    e5m2,
    e4m3_fnuz,
    e5m2_fnuz,
  };

  Kind kind = Kind::floating;
  std::uint8_t bits = 32;

  constexpr int bytes() const { return bits / 8; }
  constexpr bool is_bool() const { return kind == Kind::boolean; }
  constexpr bool is_index() const { return kind == Kind::index; }
  constexpr bool is_float() const {
    return kind == Kind::floating || kind == Kind::bfloat || is_fp8();
  }
  /// A float of 8 bits. Arithmetic on one is done in f32, and gives an f32.
  constexpr bool is_fp8() const {
    return kind == Kind::e4m3 || kind == Kind::e5m2 || kind == Kind::e4m3_fnuz ||
           kind == Kind::e5m2_fnuz;
  }
  /// A real part and then an imaginary one, as in std::complex. It is not a float.
  constexpr bool is_complex() const { return kind == Kind::complex; }
  constexpr bool is_integer() const { return !is_float() && !is_bool() && !is_complex(); }
  constexpr bool is_signed() const { return kind == Kind::sint || kind == Kind::index; }
  /// The type of a complex number's parts. Any other type is its own.
  constexpr DType part() const {
    return is_complex() ? DType{Kind::floating, static_cast<std::uint8_t>(bits / 2)} : *this;
  }
  friend constexpr bool operator==(DType, DType) = default;

  /// "f32", "bf16", "u8", "bool", "index" and so on.
  std::string name() const;
  /// The inverse of name(). Throws InputError, listing the valid names.
  static DType parse(std::string_view name);
};

inline constexpr DType boolean{DType::Kind::boolean, 8};
inline constexpr DType i8{DType::Kind::sint, 8};
inline constexpr DType i16{DType::Kind::sint, 16};
inline constexpr DType i32{DType::Kind::sint, 32};
inline constexpr DType i64{DType::Kind::sint, 64};
inline constexpr DType u8{DType::Kind::uint, 8};
inline constexpr DType u16{DType::Kind::uint, 16};
inline constexpr DType u32{DType::Kind::uint, 32};
inline constexpr DType u64{DType::Kind::uint, 64};
/// The Open Compute formats. f8e4m3 has no infinity, so a value that is too large becomes NaN.
inline constexpr DType f8e4m3{DType::Kind::e4m3, 8};
inline constexpr DType f8e5m2{DType::Kind::e5m2, 8};
/// The formats of AMD's gfx942. They have one NaN, and no infinity or -0.
inline constexpr DType f8e4m3fnuz{DType::Kind::e4m3_fnuz, 8};
inline constexpr DType f8e5m2fnuz{DType::Kind::e5m2_fnuz, 8};
inline constexpr DType f16{DType::Kind::floating, 16};
inline constexpr DType bf16{DType::Kind::bfloat, 16};
inline constexpr DType f32{DType::Kind::floating, 32};
inline constexpr DType f64{DType::Kind::floating, 64};
inline constexpr DType c64{DType::Kind::complex, 64};
inline constexpr DType c128{DType::Kind::complex, 128};
inline constexpr DType index_type{DType::Kind::index, 64};

}  // namespace warpfold
