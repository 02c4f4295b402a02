#include "tests/scheduling/fuzz/schedules.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <ranges>
#include <set>

#include "arith/statements.h"
#include "driver/jit.h"
#include "scheduling/graph.h"
#include "scheduling/reads.h"

namespace warpfold::fuzz {
namespace {

using scheduling::Key;
using scheduling::Loop;
using scheduling::Node;

constexpr std::array index_names{"thread_x", "thread_y", "thread_z",
                                 "block_x",  "block_y",  "block_z"};

std::string names(const std::vector<Var>& axes) {
  std::string text;
  for (const Var& axis : axes) text += (text.empty() ? "" : ", ") + axis.name();
  return text;
}

// Makes one stage's choices. It reads the schedule's graph, but changes it by the public API alone.
class StageScheduler {
 public:
  StageScheduler(const Key& key, const Target& target, Random& random, RandomSchedule& result,
                 bool may_add)
      : tensor_(key, 0),
        target_(target),
        random_(random),
        s_(result.schedule),
        steps_(result.steps),
        may_add_(may_add) {}

  void run() {
    const bool may_inline = !node().definition.reduction && !node().output;
    if (random_.percent(may_inline ? 15 : 1)) {
      call("compute_inline()").compute_inline();
      return;
    }
    const Key model = place();
    if (may_add_ && random_.percent(10)) {
      const Memory memory = some_memory();
      note(fmt::format("cache_write({}, {})", tensor_.name(), memory_name(memory)));
      s_.cache_write(tensor_, memory);
    }
    if (model && random_.percent(node().host ? 45 : 10)) {
      call("tile_like(s[" + model->name + "])").tile_like(s_[Tensor(model, 0)]);
    } else {
      reshape_loops();
      mark_loops();
    }
    if (!node().output && random_.percent(20)) lay_out_storage();
    if (random_.percent(8)) call("stream_stores()").stream_stores();
    if (!node().definition.axes.empty() && random_.percent(12)) {
      const Var axis = random_.pick(node().definition.axes);
      call("clamp(" + axis.name() + ")").clamp(axis);
    }
    if (node().host && !node().definition.reduction && random_.percent(30)) {
      const int depth = 1 + static_cast<int>(steps_.size() % 4);
      call(fmt::format("pipeline({})", depth)).pipeline(depth);
    }
    if (node().host && node().memory == shared && steps_.size() % 2 == 0)
      call("swizzle()").swizzle();
    use_reads();
    if (random_.percent(3)) blunder();
  }

 private:
  const scheduling::Graph& graph() const { return s_.graph(); }
  const Node& node() const { return *graph().find(tensor_.definition()); }
  void note(const std::string& text) { steps_.push_back("s." + text); }
  Stage call(const std::string& text) {
    steps_.push_back("s[" + node().name() + "]." + text);
    return s_[tensor_];
  }
  Memory some_memory() { return random_.percent(target_.is_gpu() ? 55 : 10) ? shared : local; }
  static const char* memory_name(Memory memory) { return memory == shared ? "shared" : "local"; }

  // Returns a stage that this one may be tiled like.
  Key place() {
    std::vector<const Node*> readers;
    for (const Node& other : graph().stages) {
      if (reads_through_inlining(other) && !other.inlined) readers.push_back(&other);
    }
    if (readers.empty()) return nullptr;
    const Node* host = random_.percent(75) ? readers.back() : random_.pick(readers);
    Key model = host->key;
    if (random_.percent(node().output ? 50 : 15)) return model;
    Var axis;
    while (host->host && (host->loops.empty() || random_.percent(40))) {
      axis = host->host_axis;
      host = graph().find(host->host);
    }
    if (host->loops.empty()) return model;
    if (!axis.defined() || random_.percent(25)) axis = random_.pick(host->loops).var;
    if (host->loops[*host->position_of(axis)].is_vectorized() && random_.percent(90)) {
      if (host->loops.size() == 1) return model;
      axis = host->loops[host->loops.size() - 2].var;
    }
    call(fmt::format("compute_at(s[{}], {})", host->name(), axis.name()))
        .compute_at(s_[Tensor(host->key, 0)], axis);
    if (random_.percent(70)) {
      const Memory memory = some_memory();
      call(fmt::format("store_in({})", memory_name(memory))).store_in(memory);
    }
    const Node& next = *(&node() + 1);
    if (next.host == host->key && ir::equal(next.host_axis, axis) && random_.percent(50)) {
      steps_.push_back("s[" + next.name() + "].compute_with(s[" + node().name() + "])");
      s_[Tensor(next.key, 0)].compute_with(s_[tensor_]);
    }
    return random_.percent(50) ? model : host->key;
  }

  bool reads_through_inlining(const Node& reader) const {
    return std::ranges::any_of(scheduling::reads_of(reader.definition), [&](const Expr& read) {
      const Node* source = graph().find(tensor::tensor_of(read).definition());
      return source == &node() ||
             (source != nullptr && source->inlined && reads_through_inlining(*source));
    });
  }

  int factor() {
    const int warp = target_.is_gpu() ? target_.warp_size() : 8;
    if (random_.percent(20))
      return random_.pick({warp, warp, warp / 2, warp + 1, warp * 2, warp + 16});
    return random_.pick({1, 2, 2, 2, 3, 3, 4, 4, 4, 5, 6, 8, 8});
  }

  std::vector<Loop> plain_loops() const {
    std::vector<Loop> loops;
    std::ranges::copy_if(node().loops, std::back_inserter(loops), &Loop::is_plain);
    return loops;
  }

  void reshape_loops() {
    for (int moves = random_.between(0, 4); moves > 0 && !plain_loops().empty(); --moves) {
      const Loop loop = random_.pick(plain_loops());
      const std::size_t next = *node().position_of(loop.var) + 1;
      const int kind = random_.between(0, 11);
      if (kind == 0) {
        const int parts = factor();
        call(fmt::format("divide({}, {})", loop.var.name(), parts)).divide(loop.var, parts);
      } else if (kind < 5) {
        const int by = factor();
        call(fmt::format("split({}, {})", loop.var.name(), by)).split(loop.var, by);
      } else if (kind == 5) {
        const std::array by{factor(), random_.pick({2, 3, 4})};
        call(fmt::format("split({}, {}, {})", loop.var.name(), by[0], by[1]))
            .split(loop.var, by[0], by[1]);
      } else if (kind < 8) {
        if (next == node().loops.size() || node().loops[next].combines != loop.combines) continue;
        const std::vector<Var> pair{loop.var, node().loops[next].var};
        call("fuse({" + names(pair) + "})").fuse(pair);
      } else if (kind < 10) {
        reorder();
      } else if (may_add_ && loop.combines && !node().is_scan()) {
        note(fmt::format("rfactor({}, {})", tensor_.name(), loop.var.name()));
        s_.rfactor(tensor_, loop.var);
      }
    }
  }

  void reorder() {
    std::vector<Loop> loops = random_.shuffled(node().loops);
    const bool keep_order = node().is_ordered() && random_.percent(90);
    auto combining = std::views::filter(node().loops, &Loop::combines);
    auto original = combining.begin();
    std::vector<Var> axes;
    for (const Loop& loop : loops)
      axes.push_back(keep_order && loop.combines ? (original++)->var : loop.var);
    call("reorder({" + names(axes) + "})").reorder(axes);
  }

  void mark_loops() {
    std::vector<Loop> loops = plain_loops();
    const bool in_order =
        !loops.empty() && loops.back().combines && node().is_ordered() && !node().is_scan();
    if (!loops.empty() && random_.percent(in_order ? 3 : 35)) {
      const Var axis = loops.back().var;
      call("vectorize(" + axis.name() + ")").vectorize(axis);
      loops.pop_back();
    }
    std::vector<GpuIndex> threads{thread_z, thread_y, thread_x};
    if (random_.percent(40)) threads = random_.shuffled(threads);
    std::vector<GpuIndex> blocks = random_.shuffled<GpuIndex>({block_x, block_y, block_z});
    const auto bind = [&](const Var& axis, std::vector<GpuIndex>& free) {
      call(fmt::format("bind({}, {})", axis.name(), index_names.at(free.back())))
          .bind(axis, free.back());
      free.pop_back();
    };
    for (std::size_t i = loops.size(); i-- > 0;) {
      const Var& axis = loops[i].var;
      const int spread =
          node().host ? 0 : (i == 0 ? 55 : 15) / (loops[i].combines && i > 0 ? 2 : 1);
      if (!blocks.empty() && random_.percent(spread)) {
        if (target_.is_gpu()) {
          bind(axis, blocks);
        } else {
          call("parallel(" + axis.name() + ")").parallel(axis);
        }
      } else if (target_.is_gpu() && !threads.empty() && random_.percent(55)) {
        bind(axis, threads);
      } else if (random_.percent(15)) {
        unroll(loops[i]);
      }
    }
  }

  // Only a few copies, because the time to compile grows with them.
  void unroll(const Loop& loop) {
    const int by = random_.between(2, 4);
    const Var inner =
        call(fmt::format("split({}, {})", loop.var.name(), by)).split(loop.var, by)[1];
    call("unroll(" + inner.name() + ")").unroll(inner);
  }

  void lay_out_storage() {
    std::vector<int> dimensions(node().definition.axes.size());
    for (int moves = random_.between(1, 3); moves > 0 && !dimensions.empty(); --moves) {
      std::iota(dimensions.begin(), dimensions.end(), 0);
      const int d = random_.pick(dimensions);
      const int amount = random_.between(1, 4);
      const int kind = random_.between(0, 2);
      if (kind == 0) {
        call(fmt::format("split_storage({}, {})", d, amount)).split_storage(d, amount);
        dimensions.push_back(0);
      } else if (kind == 1) {
        call(fmt::format("pad_storage({}, {})", d, amount)).pad_storage(d, amount);
      } else {
        const std::vector<int> order = random_.shuffled(dimensions);
        call(fmt::format("reorder_storage({{{}}})", fmt::join(order, ", "))).reorder_storage(order);
      }
    }
  }

  void use_reads() {
    const std::vector<Expr> reads = scheduling::reads_of(node().definition);
    if (reads.empty()) return;
    const Expr read = random_.pick(reads);
    const Tensor source = tensor::tensor_of(read);
    if (!read->args.empty() && random_.percent(source.definition()->is_input() ? 10 : 1)) {
      std::vector<Expr> ahead = read->args;
      ahead[0] = ahead[0] + random_.pick({1, 1000});
      call("prefetch(" + source(ahead).to_string() + ")").prefetch(source(ahead));
    }
    if (may_add_ && random_.percent(20)) {
      const Memory memory = some_memory();
      const bool for_all = random_.percent(50);
      note(fmt::format("cache_read({}, {}, {{{}}})", source.name(), memory_name(memory),
                       for_all ? "" : tensor_.name()));
      s_.cache_read(source, memory, for_all ? std::vector<Tensor>{} : std::vector{tensor_});
    }
  }

  // Any primitive, on any loop of any stage, in whatever state.
  void blunder() {
    const Node other = random_.pick(graph().stages);
    if (other.loops.empty() || node().loops.empty()) return;
    const Var theirs = random_.pick(other.loops).var;
    const Var axis = random_.percent(15) ? theirs : random_.pick(node().loops).var;
    const std::vector<Var> pair{axis, random_.pick(node().loops).var};
    const Stage stage = s_[Tensor(other.key, 0)];
    const int number = random_.pick({-1, 0, 2, 1 << 30});
    const auto index = static_cast<GpuIndex>(random_.between(0, 5));
    switch (random_.between(0, 11)) {
      case 0:
        call(fmt::format("split({}, {})", axis.name(), std::min(number, 2)))
            .split(axis, std::min(number, 2));
        break;
      case 1: call("fuse({" + names(pair) + "})").fuse(pair); break;
      case 2: call("reorder({" + names(pair) + "})").reorder(pair); break;
      case 3:
        call(fmt::format("bind({}, {})", axis.name(), index_names.at(index))).bind(axis, index);
        break;
      case 4: call("vectorize(" + axis.name() + ")").vectorize(axis); break;
      case 5: call("unroll(" + axis.name() + ")").unroll(axis); break;
      case 6: call("parallel(" + axis.name() + ")").parallel(axis); break;
      case 7:
        call("compute_at(s[" + other.name() + "], " + theirs.name() + ")")
            .compute_at(stage, theirs);
        break;
      case 8: call("tile_like(s[" + other.name() + "])").tile_like(stage); break;
      case 9: call("compute_with(s[" + other.name() + "])").compute_with(stage); break;
      case 10: call(fmt::format("split_storage({}, 2)", number)).split_storage(number, 2); break;
      default:
        note(fmt::format("rfactor({}, {})", tensor_.name(), axis.name()));
        s_.rfactor(tensor_, axis);
    }
  }

  Tensor tensor_;
  const Target& target_;
  Random& random_;
  Schedule& s_;
  std::vector<std::string>& steps_;
  bool may_add_;
};

// The statements that one thread runs. A loop over an unknown extent counts as a short one.
double work_of(const ir::Block& block, const arith::Facts& facts) {
  double work = 0;
  for (const ir::Stmt& stmt : block) {
    if (const auto* loop = stmt.as<ir::For>()) {
      const std::int64_t trips = facts.range(loop->end - loop->begin).high;
      work += work_of(loop->body, arith::inside(*loop, facts)) *
              (trips == arith::Range::unbounded ? 16 : std::max<double>(trips, 0));
      continue;
    }
    work += 1;
    for (const ir::Block* body : ir::bodies(stmt)) work += work_of(*body, facts);
  }
  return work;
}

// Stages that are computed inside each other may repeat their work without end.
bool is_quick(const ir::Program& program, const Problem& problem) {
  constexpr double most_statements = 2e6;
  arith::Facts facts;
  for (const auto& [size, value] : problem.sizes) facts.assume(size == value);
  double work = 0;
  for (const ir::Function& function : program.functions) {
    ir::Block launch = function.body;
    for (int d = 0; d < 3; ++d) {
      launch = {ir::For{
          .var = ir::thread_index(d), .begin = 0, .end = function.threads[d], .body = launch}};
      launch = {
          ir::For{.var = ir::block_index(d), .begin = 0, .end = function.grid[d], .body = launch}};
    }
    work += work_of(launch, facts);
  }
  return work < most_statements;
}

}  // namespace

void schedule_randomly(const Problem& problem, const Target& target, Random& random,
                       RandomSchedule& result) {
  constexpr int attempts = 6;
  constexpr std::size_t most_stages = 7;
  for (const Expr& truth : problem.truths) {
    if (random.percent(40)) continue;
    result.steps.push_back("s.assume(" + truth.to_string() + ")");
    result.schedule.assume(truth);
  }
  const bool stubborn = random.percent(8);
  // The API has no undo, but the graph is a value.
  auto& graph = const_cast<scheduling::Graph&>(result.schedule.graph());
  std::set<Key> done;
  while (true) {
    const auto stages = std::views::reverse(graph.stages);
    const auto next =
        std::ranges::find_if(stages, [&](const Node& node) { return !done.contains(node.key); });
    if (next == stages.end()) return;
    const Key key = next->key;
    done.insert(key);
    const scheduling::Graph before = graph;
    const std::size_t steps = result.steps.size();
    for (int attempt = 0; attempt < attempts; ++attempt) {
      try {
        StageScheduler(key, target, random, result, graph.stages.size() < most_stages).run();
        if (is_quick(driver::lower({result.schedule, problem.parameters}, target), problem)) break;
      } catch (const ScheduleError& error) {
        result.refusals.emplace_back(error.what());
        result.legal = !stubborn;
        if (stubborn) return;
      }
      graph = before;
      result.steps.resize(steps);
    }
  }
}

}  // namespace warpfold::fuzz
