#include "codegen/nvidia/rules.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <ranges>

#include "codegen/nvidia/inline_ptx.h"
#include "codegen/nvidia/matrix_units.h"
#include "warpfold/error.h"

namespace warpfold::codegen::nvidia {
namespace {

using ir::Block;
using ir::Op;

// Undefined unless the access is one aligned run.
Expr start_of_run(const Expr& index, std::int64_t alignment, int bytes) {
  if (index->lanes == 1) return index;
  const bool is_run = index->op == Op::ramp && ir::is_constant(index->args[1], 1);
  return is_run && alignment >= bytes ? index->args[0] : Expr();
}

// A store that cp.async cannot do is done at once, which is no less right.
Block copy(ir::Store store) {
  store.async = false;
  const Expr& load = store.value;
  const int bytes = load->lanes * load->type.bytes();
  if (load->op != Op::load || load->buffer->scope != ir::Scope::global || load->type.is_bool() ||
      (bytes != 4 && bytes != 8 && bytes != 16) || store.predicate->lanes > 1) {
    return {store};
  }
  const Expr wanted = load->args[1]->op == Op::broadcast ? load->args[1]->args[0] : load->args[1];
  const Expr to = start_of_run(store.index, store.alignment, bytes);
  const Expr from = start_of_run(load->args[0], load->integer, bytes);
  if (!to.defined() || !from.defined() || wanted->lanes > 1) return {store};
  std::vector operands{ir::address(store.buffer, to), ir::address(load->buffer, from)};
  // The last operand is how many of the bytes to read. The others become zeros.
  if (!ir::is_true(wanted)) operands.push_back(select(wanted, ir::constant(u32, bytes), 0));
  // Only the widest copy can pass by the first cache.
  return ir::guarded(
      store.predicate,
      {ptx(fmt::format("cp.async.{}.shared.global [$0], [$1], {}{};", bytes == 16 ? "cg" : "ca",
                       bytes, operands.size() > 2 ? ", $2" : ""),
           operands)});
}

std::int64_t box_elements(const ir::TileCopy& tile) {
  const std::vector<int>& box = tile.map->map->box;
  return std::accumulate(box.begin(), box.end(), std::int64_t{1}, std::multiplies());
}

Block copy(const ir::TileCopy& tile, const Expr& signal, const Chip& chip) {
  const ir::TensorMap& map = *tile.map->map;
  const std::int64_t box = box_elements(tile);
  Block out;
  for (int i = 0; i < tile.boxes; ++i) {
    std::vector operands{ir::address(tile.buffer, tile.index + i * box), ir::address(tile.map, 0),
                         signal};
    std::vector<std::string> coordinates;
    for (const Expr& start : std::views::reverse(tile.origin)) {
      const int further = coordinates.empty() ? i * map.box.back() : 0;
      coordinates.push_back(fmt::format("${}", operands.size()));
      operands.push_back(cast(i32, start + further));
    }
    // The form for a block's own memory came with PTX 8.6.
    out.emplace_back(ptx(fmt::format("cp.async.bulk.tensor.{}d.shared::{}.global.mbarrier::"
                                     "complete_tx::bytes [$0], [$1, {{{}}}], [$2];",
                                     coordinates.size(), chip.ptx >= 86 ? "cta" : "cluster",
                                     fmt::join(coordinates, ", ")),
                         operands));
  }
  return out;
}

Block copy_tiles(const Chip& chip, const std::vector<ir::TileCopy>& tiles) {
  const Expr signal = ir::address(tiles[0].signals, tiles[0].slot);
  std::int64_t bytes = 0;
  for (const ir::TileCopy& tile : tiles)
    bytes += tile.boxes * box_elements(tile) * tile.buffer->type.bytes();
  Block copies{
      ptx(fmt::format("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {};", bytes), {signal})};
  for (const ir::TileCopy& tile : tiles) ir::append(copies, copy(tile, signal, chip));
  // Unless `elect` chooses the thread, ptxas wraps each copy in a loop over the active ones.
  const Var elected("elected", u32);
  return {ir::Let{elected, ptx("{ .reg .pred one; elect.sync _|one, -1; selp.u32 $r, 1, 0, one; }",
                               u32, {})},
          ir::If{elected != 0, std::move(copies)}};
}

Block asynchronous(const Chip& chip, const ir::Stmt& stmt) {
  if (const auto* store = stmt.as<ir::Store>()) return copy(*store);
  if (const auto* wait = stmt.as<ir::TileWait>()) {
    return {
        ptx("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1; "
            "@!done bra again; }",
            {ir::address(wait->signals, wait->slot), cast(u32, wait->round) & 1})};
  }
  const auto* wait = stmt.as<ir::Wait>();
  if (wait == nullptr) return {ptx("cp.async.commit_group;")};
  if (wait->what == ir::Wait::For::copies)
    return {ptx(fmt::format("cp.async.wait_group {};", wait->pending))};
  if (!chip.has_group_products()) return {};
  return {ptx(fmt::format("wgmma.wait_group.sync.aligned {};", wait->pending))};
}

Block reset_signals(const ir::Buffer& signals) {
  Block out;
  for (std::int64_t slot = 0; slot < ir::as_integer(signals->size).value_or(0); ++slot) {
    out.emplace_back(ptx("mbarrier.init.shared::cta.b64 [$0], 1;", {ir::address(signals, slot)}));
  }
  out.emplace_back(ptx("fence.proxy.async.shared::cta;"));
  return out;
}

Block store_in_block(const ir::Store& store, int rank) {
  const DType type = store.buffer->type;
  if (store.index->lanes > 1) {
    throw ScheduleError("vectorize the stores of", store.buffer->name, "",
                        "a cluster of blocks cannot store vectors in shared memory",
                        "Unroll its vectorized loop, or use a block that one multiprocessor holds");
  }
  const Expr bits =
      type.is_bool() ? cast(u8, store.value) : bitcast({DType::Kind::uint, type.bits}, store.value);
  return ir::guarded(
      store.predicate,
      {ptx(fmt::format("{{ .reg .b32 there; mapa.shared::cluster.u32 there, $0, {}; "
                       "st.shared::cluster.b{} [there], $1; }}",
                       rank, type.bits),
           {ir::address(store.buffer, store.index), type.bits < 32 ? cast(u32, bits) : bits})});
}

}  // namespace

ir::IntrinsicRules common_rules(const Chip& chip) {
  if (!chip.has_ampere_instructions()) return {};
  return {.asynchronous = std::bind_front(asynchronous, chip),
          .copy_tiles = std::bind_front(copy_tiles, chip),
          .reset_signals = reset_signals,
          .group = group_rules(),
          .cluster_barrier = {ptx("barrier.cluster.arrive.aligned;"),
                              ptx("barrier.cluster.wait.aligned;")},
          .store_in_block = store_in_block};
}

}  // namespace warpfold::codegen::nvidia
