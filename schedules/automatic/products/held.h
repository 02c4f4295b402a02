// Packs the constants of a product's factor ahead of the calls, in the order that its tiles read.
#pragma once

#include <cstdint>
#include <optional>

#include "schedules/automatic/constants.h"
#include "schedules/automatic/products/match.h"
#include "schedules/tiling/dots.h"

namespace warpfold::ops {

/// Whether the factor's main read is of a constant that can be packed.
bool is_held(const Factor& factor, const AxisList& depth, const Constants& constants);
/// Whether the factor's value is a function of that read alone.
bool has_one_source(const Factor& factor);
/// Whether the factor takes only the low four bits of each byte that it reads there.
bool reads_nibbles(const Factor& factor);

/// In one word. Its bytes' low halves hold the first four, and their high halves the others.
inline constexpr int nibbles_in_word = 8;

/// Packs the main read: see `pack` for `width`. Nibbles go eight to a word.
void hold(Factor& factor, const AxisList& depth, int width, Constants& constants);
/// Packs the factor's values into the words of `dot`. It then gives the word that holds each.
void hold_words(Factor& factor, const AxisList& depth, int width, const Dot& dot,
                Constants& constants);
/// Packs each other constant that `e` reads along the factor's one axis, such as a scale for each
/// block of the depth, into panels of this width.
Expr hold_parameters(const Expr& e, const Factor& factor, const AxisList& depth, int width,
                     Constants& constants);

/// How many steps in a row, from each multiple of that number, leave `e` the same. Nothing if the
/// depth has several axes.
std::optional<std::int64_t> block_of(const Expr& e, const AxisList& depth);

}  // namespace warpfold::ops
