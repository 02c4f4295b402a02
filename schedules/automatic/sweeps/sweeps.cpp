#include "schedules/automatic/sweeps/sweeps.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <set>

#include "arith/facts.h"
#include "ir/matrix_unit.h"
#include "ir/typing.h"
#include "schedules/automatic/products/layout.h"
#include "schedules/automatic/sweeps/tiles.h"
#include "schedules/tiling/counts.h"
#include "scheduling/reads.h"
#include "tensor/shapes.h"
#include "tensor/sweeps/crossing.h"

namespace warpfold::ops {
namespace {

using ir::Op;
using scheduling::Key;
using scheduling::Node;
using tensor::Definition;
using tensor::Fit;
using tensor::Sweep;

// On a GPU, a wider tile would leave a block too few rows.
constexpr std::int64_t widest_on_gpu = 1024;
// The sums of wider values crowd a GPU's registers.
constexpr std::int64_t widest_in_registers = 256;
// With fewer keys than this many times its depth, a deep product is cheap to store.
constexpr std::int64_t least_keys_per_depth = 4;
// Up to this many rows of a size that is not known get a GPU's smallest tile.
constexpr int most_decoding_rows = 16;
// A block that shares the keys with others takes at least this many.
constexpr int fewest_keys_of_part = 256;
constexpr int most_parts = 32;
// The keys of a deep product are so much work that every multiprocessor should have some.
constexpr int most_deep_parts = 256;
// Fewer rows are too little work to pay for the totals of a cross sum, or for another copy of
// those.
constexpr int fewest_crossed_rows = 32;
constexpr int fewest_rows_of_copy = 256;
// There are more copies than this only while they all fit that many bytes.
constexpr int most_large_copies = 4;
constexpr double most_bytes_of_small_copies = 64 << 20;

Fit fit_of(const Sweep& sweep, const Target& target) {
  if (!sweep.column.extent.constant()) return Fit::not_at_all;
  if (!target.is_gpu()) return Fit::well;
  const SweepWidths widths(sweep);
  const std::int64_t least_keys = least_keys_per_depth * widths.depth;
  const bool is_narrow = widths.values <= widest_in_registers;
  const bool suits_slabs =
      is_narrow && sweep.key.extent.constant().value_or(least_keys) >= least_keys;
  if ((widths.depth + widths.values > widest_on_gpu && !suits_slabs) ||
      !gpu_sweep_tile(sweep, target)) {
    return Fit::not_at_all;
  }
  return is_narrow ? Fit::well : Fit::badly;
}

void add_slices(Schedule& schedule, const tensor::Slices& slices) {
  // A formula brings its new stages in the order in which it reads them. So one that reads all the
  // parts stands in for the first sum, until they have their places.
  const Tensor& first = slices.formulas[0].first;
  schedule.redefine(first, compute("parts", first.shape(), [&](const Index&) {
                      Expr all = cast(f32, 0);
                      for (const Tensor& part : slices.parts)
                        all = all + cast(f32, part(Index(part.rank(), 0)));
                      return cast(first.type(), all);
                    }));
  for (const auto& [sum, formula] : slices.formulas) schedule.redefine(sum, formula);
}

// The stages that the outputs still need, and that read `key`.
std::vector<const Node*> readers_of(const scheduling::Graph& graph, const Key& key) {
  std::set<Key> needed;
  std::vector<const Node*> readers;
  for (const Node& node : std::views::reverse(graph.stages)) {
    if (!node.output && !needed.contains(node.key)) continue;
    for (const Expr& read : tensor::reads_of(node.definition))
      needed.insert(tensor::tensor_of(read).definition());
    if (!tensor::reads_of(node.definition, key).empty()) readers.push_back(&node);
  }
  return readers;
}

// The last elementwise stage that has one element for each of the member's, with its own axes as
// its place.
Sweep::Member last_map_of(Sweep::Member member, const scheduling::Graph& graph) {
  while (!graph.find(member.stage)->output) {
    const std::vector<const Node*> readers = readers_of(graph, member.stage);
    if (readers.size() != 1 || readers[0]->definition.reduction || readers[0]->host) break;
    const Definition& reader = readers[0]->definition;
    const std::vector<Expr> reads = tensor::reads_of(reader, member.stage);
    const Tuple& indices = reads[0]->args;
    bool covers = indices.size() == reader.axes.size();
    for (std::size_t d = 0; d < reader.axes.size() && covers; ++d) {
      const auto index = std::ranges::find_if(indices, std::bind_front(ir::equal, reader.axes[d]));
      covers = index != indices.end() &&
               tensor::same_size(member.stage->shape[index - indices.begin()], reader.shape[d]);
    }
    if (reads.size() > 1 || !covers) break;
    member = {readers[0]->key,
              ir::substitute_all(member.place, ir::zipped(member.stage->axes, indices))};
  }
  return member;
}

// Tuning records know a sweep by its last stage and the tensors that it multiplies.
Knobs knobs_of(const Sweep& sweep, const std::string& name, const Target& target) {
  std::vector<Tensor> sources;
  const auto add = [&](const Expr& factor) {
    const Expr bare = ir::unwidened(factor);
    if (bare->op == Op::read) sources.push_back(tensor::tensor_of(bare));
  };
  for (const Sweep::Product& product : sweep.products) {
    add(product.left);
    add(product.right);
  }
  if (sweep.wide_sum() != nullptr) add(sweep.wide_sum()->value);
  return sources.empty() ? Knobs() : Knobs(name, sources, target);
}

// A bound on the number of rows in this variant, or 0 for none. Decoding has few rows and many
// keys.
std::int64_t bound_rows(const Sweep& sweep, const Context& context) {
  const Expr& rows = sweep.row.extent;
  if (rows.constant()) return *rows.constant();
  const std::int64_t few = std::max<std::int64_t>(
      context.target.is_gpu() ? most_decoding_rows : most_single_rows, row_multiple(sweep));
  const bool may_decode =
      !ir::equal(rows, sweep.key.extent) && !context.target.is_batch_invariant();
  return may_decode && context.choices.holds(rows <= few) ? few : 0;
}

// With few tiles of rows, several blocks share out the keys of each.
int count_parts(const Sweep& sweep, std::int64_t row_tiles, const Context& context) {
  std::int64_t blocks = row_tiles;
  for (const auto* axes : {&sweep.batch, &sweep.parts}) {
    for (const tensor::ReduceAxis& axis : *axes) blocks *= axis.extent.constant().value_or(1);
  }
  if (!context.target.is_gpu()) return 1;
  // If the rows are not known, or must not matter, only a deep product is worth the second kernel.
  const bool deep = is_deep(SweepWidths(sweep).depth);
  const bool counts_rows = blocks > 0 && !context.target.is_batch_invariant();
  if (!counts_rows && !deep) return 1;
  const Expr& keys = sweep.key.extent;
  const auto parts = std::min<std::int64_t>(
      {counts_rows ? 2 * context.target.info().multiprocessors / blocks : most_parts,
       deep ? most_deep_parts : most_parts,
       keys.constant().value_or(most_parts * fewest_keys_of_part) / fewest_keys_of_part});
  return parts > 2 && context.choices.holds(keys >= 4 * fewest_keys_of_part)
             ? static_cast<int>(parts)
             : 1;
}

// A task owns one copy of the cross sums' totals, for one element of the batch. Returns how many
// copies give every core tasks, or 0 if separate sweeps are better.
int count_copies(const Sweep& sweep, const Context& context) {
  const Target& target = context.target;
  const auto is_narrow = [](const tensor::ReduceAxis& axis) {
    return !is_deep(*axis.extent.constant());
  };
  const std::int64_t rows = sweep.row.extent.constant().value_or(fewest_rows_of_copy);
  if (target.is_gpu() || target.is_batch_invariant() || rows < fewest_crossed_rows ||
      !is_narrow(sweep.column) ||
      !std::ranges::all_of(sweep.crossing, is_narrow, &Sweep::CrossSum::column)) {
    return 0;
  }
  Expr batch = 1;
  std::int64_t known = 1;
  for (const tensor::ReduceAxis& axis : sweep.batch) {
    batch = batch * axis.extent;
    known *= std::max<std::int64_t>(axis.extent.constant().value_or(1), 1);
  }
  const int cores = target.multiprocessors();
  if (!batch.constant()) return known >= cores || context.choices.holds(batch >= cores) ? 1 : 0;

  std::int64_t columns = 0;
  for (const Sweep::CrossSum& cross : sweep.crossing) columns += *cross.column.extent.constant();
  const auto are_small = [&](int copies) {
    const auto keys = sweep.key.extent.constant();
    return keys && static_cast<double>(*keys) * static_cast<double>(copies * known * columns) *
                           sweep.type.bytes() <=
                       most_bytes_of_small_copies;
  };
  auto copies =
      static_cast<int>(std::min(divide_up(2 * cores, known), divide_up(rows, fewest_rows_of_copy)));
  while (copies > most_large_copies && !are_small(copies)) --copies;
  return known * copies >= cores ? copies : 0;
}

// The formula of a cross sum's stage, which adds up the copies of its totals.
Tensor from_totals(Definition stage, const Sweep::CrossSum& cross, const Tensor& totals) {
  const Index& place = cross.member.place;
  const int position = totals.rank() - 3;
  const tensor::ReduceAxis copy{Var("copy"), 0, totals.shape()[position]};
  tensor::Reduction& sum = *stage.reduction;
  sum.axes = cross.parts;
  sum.axes.push_back(copy);
  sum.values = {totals(inserted(place, position, copy.var))};
  const Expr result = ir::substitute(cross.member.result, {{cross.sum.symbol, sum.results[0]}});
  stage.body = ir::substitute_all(stage.body, {{sum.results[0], result}});
  return tensor::stage_of(std::move(stage));
}

}  // namespace

std::int64_t row_multiple(const Sweep& sweep) {
  return std::max<std::int64_t>(arith::Facts().divisor(arith::Polynomial::of(sweep.row.extent)), 1);
}

SweepWidths::SweepWidths(const Sweep& sweep) {
  for (const Sweep::Product& product : sweep.products) depth += *product.depth.extent.constant();
  if (sweep.wide_sum() != nullptr) values = *sweep.column.extent.constant();
}

TileLoad::TileLoad(const Stages& stages, const Tensor& tile) {
  const Definition& stage =
      std::ranges::find(stages.nodes(), tile.definition(), &Node::key)->definition;
  Expr value = stage.body[0];
  is_bare = true;
  while (value->op == Op::select) {
    const bool is_check = scheduling::is_out_of_range(value->args[2]);
    if (!is_check && value->args[2]->op != Op::constant) break;
    is_bare = is_bare && is_check;
    value = Expr(value->args[1]);
  }
  source = {.type = tile.type(), .is_copy = value->op == Op::read};
  is_bare = is_bare && source.is_copy && !tensor::is_gather(value);
  // Of several reads, one that varies along both axes decides.
  ir::visit(value, [&](const Expr& read) {
    if (read->op != Op::read || !ir::uses(read, stage.axes[0]) || !ir::uses(read, stage.axes[1]))
      return;
    along =
        ir::uses(read->args.back(), stage.axes[0]) && !ir::uses(read->args.back(), stage.axes[1])
            ? 0
            : 1;
    const Tensor whole = tensor::tensor_of(read);
    const ContiguousRun run(read, {{stage.axes[along], 0, stage.shape[along]}});
    source.vector = 16 / read->type.bytes();
    while (source.vector > 1 &&
           (!run.is_in_vectors(source.vector, {}) ||
            whole.shape().back().constant().value_or(1) % source.vector != 0)) {
      source.vector /= 2;
    }
  });
}

bool is_one_sweep(const Tensor& stage, const Target& target) {
  std::vector<Key> stages = tensor::dependencies({stage});
  std::erase_if(stages, [](const Key& key) { return key->is_input(); });
  const std::vector<Sweep> sweeps =
      tensor::find_sweeps(stages, {stage.definition()}, [&](const Sweep& sweep) {
        return fit_of(sweep, target);
      }).sweeps;
  const auto reduces = [](const Key& key) { return key->reduction.has_value(); };
  return sweeps.size() == 1 && std::cmp_equal(std::ranges::count_if(stages, reduces),
                                              sweeps[0].members.size() + sweeps[0].products.size());
}

struct Sweeps::Kernel {
  SweepFold fold;
  bool on_matrix_unit;
  std::optional<Sweep::Member> host;  // The stage that the fold is computed in.
};

Sweeps::Sweeps(const Context& context) : context_(context) {
  if (context.overwrites()) return;
  std::vector<Key> stages;
  std::vector<Key> outputs;
  for (const Node& node : context.schedule.graph().stages) {
    stages.push_back(node.key);
    if (node.output) outputs.push_back(node.key);
  }
  tensor::SweepPlan found = tensor::find_sweeps(
      stages, outputs, [&](const Sweep& sweep) { return fit_of(sweep, context.target); });
  tensor::cross_sweeps(found.sweeps,
                       [&](const Sweep& sweep) { return count_copies(sweep, context) > 0; });
  for (const auto& [stage, formula] : found.gatherers) context.schedule.redefine(stage, formula);
  for (const tensor::Slices& slices : found.slices) add_slices(context.schedule, slices);
  for (const Sweep& sweep : found.sweeps) add(sweep);
}

void Sweeps::add(const Sweep& sweep) {
  Schedule& s = context_.schedule;
  const Target& target = context_.target;
  const auto is_wide = [](const Sweep::Member& m) { return !ir::is_constant(m.place.back(), 0); };
  const auto wide = std::ranges::find_if(sweep.members, is_wide);
  const Sweep::Member last =
      last_map_of(wide != sweep.members.end() ? *wide : sweep.members.back(), s.graph());

  const Knobs knobs = knobs_of(sweep, last.stage->name, target);
  const bool crosses = !sweep.crossing.empty();
  const std::int64_t most_rows =
      crosses ? sweep.row.extent.constant().value_or(0) : bound_rows(sweep, context_);
  std::optional<SweepTile> tile =
      matrix_sweep_tile(sweep, most_rows, ir::is_half(last.stage->types[0]), knobs, target);
  if (!tile) {
    tile = target.is_gpu() ? gpu_sweep_tile(sweep, target)
                           : cpu_sweep_tile(sweep, most_rows, knobs, target);
  }
  tile->parts = count_parts(sweep, divide_up(most_rows, tile->rows), context_);
  if (crosses) tile->copies = count_copies(sweep, context_);
  // The unit that copies whole tiles takes no empty tensor, and counts in 32 bits.
  if (tile->unit_type && target.info().copies_tiles) {
    Choices::Conditions countable;
    for (const auto& axis : sweep.batch) countable.push_back(axis.extent);
    countable.push_back(sweep.key.extent);
    for (Expr& size : countable)
      size = 0 < size && size <= std::numeric_limits<std::int32_t>::max() / 2;
    context_.choices.choose({countable, {}});
  }
  Kernel kernel{SweepFold(sweep, *tile, target), tile->unit_type.has_value()};

  for (const Sweep::Member& member : sweep.members) {
    Definition formula = s.graph().find(member.stage)->definition;
    const Expr result = ir::substitute(member.result, kernel.fold.results_at(member.place));
    for (Expr& value : formula.body)
      value = ir::substitute(value, {{formula.reduction->results[0], result}});
    formula.reduction.reset();
    s.redefine({member.stage, 0}, tensor::stage_of(formula));
  }

  for (std::size_t i = 0; i < sweep.crossing.size(); ++i) {
    const Key& stage = sweep.crossing[i].member.stage;
    s.redefine({stage, 0}, from_totals(s.graph().find(stage)->definition, sweep.crossing[i],
                                       kernel.fold.crossing[i].totals));
  }

  // These get no kernels of their own, and the tiles are not inlined.
  if (kernel.fold.steps.definition()) {
    const Stage tiles = s[kernel.fold.tiles[0]];
    s[kernel.fold.steps].compute_at(tiles, tiles.axis(-1));
    for (const Tensor& totals : kernel.fold.totals) s[totals].compute_at(tiles, tiles.axis(-1));
  }

  // The last map takes in what lies between it and the fold. Every column holds its row's totals,
  // so that it reads nothing but its own element of the fold.
  const Key results =
      (kernel.fold.merged.empty() ? kernel.fold.tiles : kernel.fold.merged)[0].definition();
  const Expr own = kernel.fold.results_at(last.place).begin()->second;
  bool is_own = true;
  std::set<Key> between{results};
  for (const Node& node : s.graph().stages) {
    const auto follows = [&](const Expr& e) {
      return between.contains(tensor::tensor_of(e).definition());
    };
    if (!node.definition.reduction && !node.output && !node.host &&
        std::ranges::any_of(tensor::reads_of(node.definition), follows)) {
      between.insert(node.key);
    }
  }
  const std::function<Expr(const Expr&)> expand = [&](const Expr& root) {
    return ir::rewrite(root, [&](const Expr& e) {
      if (e->op != Op::read || !between.contains(tensor::tensor_of(e).definition())) return e;
      const Tensor source = tensor::tensor_of(e);
      if (source.definition() != results) {
        const Definition& stage = s.graph().find(source.definition())->definition;
        return expand(
            ir::substitute(stage.body[source.component()], ir::zipped(stage.axes, e->args)));
      }
      const bool same_row =
          std::equal(own->args.begin(), own->args.end() - 1, e->args.begin(), ir::equal);
      is_own = is_own && same_row;
      return same_row ? source(own->args) : e;
    });
  };
  Definition formula = s.graph().find(last.stage)->definition;
  for (Expr& value : formula.body) value = expand(value);
  s.redefine({last.stage, 0}, tensor::stage_of(std::move(formula)));
  const auto is_axis = [](const Expr& index) { return index->op == Op::variable; };
  if (is_own && !crosses && kernel.fold.merged.empty() &&
      readers_of(s.graph(), results).size() == 1 && std::ranges::all_of(last.place, is_axis)) {
    kernel.host = last;
    // This keeps the host from being inlined.
    s[kernel.fold.tiles[0]].compute_at(s[{last.stage, 0}], Var(last.place.back()));
  }
  kernels_.push_back(std::make_shared<const Kernel>(std::move(kernel)));
}

void Sweeps::tile(Stages& stages) const {
  const Schedule& s = context_.schedule;
  for (const auto& kernel : kernels_) {
    const SweepFold& fold = kernel->fold;
    const Tensor stored = kernel->host ? Tensor(kernel->host->stage, 0) : fold.tiles[0];
    const Node& node = *std::ranges::find(stages.nodes(), stored.definition(), &Node::key);
    if (!stages.needs_kernel(node)) continue;
    stages.place(node);
    SweepRoot root{s[stored]};
    std::vector<Var> loops = node.definition.axes;
    if (kernel->host) {
      loops.clear();
      for (const Expr& axis : kernel->host->place) loops.emplace_back(axis);
      const auto [block, row] = root.stage.split(loops.end()[-2], fold.tile_rows);
      loops.end()[-2] = block;
      loops.insert(loops.end() - 1, row);
      root.stage.reorder(loops);
    } else if (!fold.steps.definition()) {
      // An axis of the batch that no inner stage uses starts inside the steps.
      std::vector<Var> order = loops;
      order.insert(order.end() - 2, {root.stage.reduce_axis(0), root.stage.reduce_axis(1)});
      root.stage.reorder(order);
    }
    std::vector<Var> tasks(loops.begin(), loops.end() - 2);
    if (!fold.crossing.empty()) {
      const auto [turn, copy] = root.stage.split(tasks.back(), fold.copies);
      root.stage.reorder({copy, turn});
      tasks.back() = copy;
    }
    root = {root.stage, root.stage.fuse(tasks), loops.end()[-2], loops.back()};
    if (kernel->host) s[fold.tiles[0]].compute_at(root.stage, root.task);
    if (kernel->on_matrix_unit) {
      tile_sweep_on_matrix_unit(s, stages, fold, root, context_.target);
    } else if (context_.target.is_gpu()) {
      tile_sweep_on_gpu(s, fold, root);
    } else {
      tile_sweep_on_cpu(s, stages, fold, root, context_.target);
    }
  }
}

}  // namespace warpfold::ops
