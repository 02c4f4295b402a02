#include "warpfold/export.h"

#include <algorithm>
#include <set>

#include "driver/export/library_writer.h"
#include "driver/plan_builder.h"
#include "graph/compile/lower.h"
#include "graph/compile/progress.h"
#include "runtime/driver.h"

namespace warpfold {
namespace {

using runtime::PlanParameter;
using Home = runtime::NetworkPlan::Home;

std::vector<PlanParameter> ports_of(const runtime::NetworkPlan& plan) {
  std::vector<PlanParameter> ports;
  for (const runtime::NetworkPlan::Buffer& buffer : plan.buffers) {
    if (!buffer.is_port()) continue;
    ports.push_back({.name = (buffer.home == Home::state ? "state " : "") + buffer.name,
                     .role = buffer.home == Home::output ? PlanParameter::Role::output
                                                         : PlanParameter::Role::input,
                     .type = buffer.type,
                     .shape_text = buffer.shape_text});
  }
  for (const runtime::NetworkPlan::KeptSize& size : plan.kept_sizes) {
    ports.push_back({.name = "state " + size.name, .type = i64, .shape_text = "[] on the CPU"});
  }
  return ports;
}

// A library holds a model's weights as one block.
Array join_weights(graph::LoweredModel& lowered) {
  if (lowered.weights.size() == 1) return lowered.weights[0]->on({});
  const auto padded = [](std::int64_t bytes) {
    return (bytes + runtime::max_alignment - 1) & -runtime::max_alignment;
  };
  std::int64_t bytes = 0;
  for (const auto& block : lowered.weights) bytes += padded(block->size());
  const Array joined({bytes}, u8);
  std::fill_n(joined.data<char>(), bytes, 0);
  bytes = 0;
  for (const auto& block : lowered.weights) {
    std::copy_n(block->on({}).data<char>(), block->size(), joined.data<char>() + bytes);
    for (runtime::NetworkPlan::Buffer& buffer : lowered.plan.buffers) {
      const bool is_later = buffer.home == Home::weights && buffer.offset >= bytes + block->size();
      if (is_later) buffer.offset += padded(block->size()) - block->size();
    }
    bytes += padded(block->size());
  }
  return joined;
}

void add_model(driver::LibraryWriter& writer, std::size_t entry, const ModelBuilder& model,
               const Target& target) {
  graph::LoweredModel lowered = graph::lower_model(model.graph(), target);
  const Array weights = join_weights(lowered);
  runtime::Build build{std::vector<runtime::Plan>(lowered.kernels.size()), lowered.plan};
  graph::Progress progress("built", build.kernels.size());
  graph::in_parallel(build.kernels.size(), [&](std::size_t i) {
    const graph::KernelSource& source = lowered.kernels[i];
    graph::in_layer(source.name, [&] {
      build.kernels[i] =
          driver::PlanBuilder(source.op, target, driver::Layouts::of_model).complete();
    });
    progress.advance();
  });
  std::set<std::string> packed;
  for (const runtime::NetworkPlan::Buffer& buffer : lowered.plan.buffers) {
    const std::size_t rank = buffer.shape.size();
    if (buffer.home != Home::input || rank == 0) continue;
    if (!packed.insert(buffer.type.name() + " " + std::to_string(rank)).second) continue;
    build.kernels.push_back(
        driver::PlanBuilder(graph::input_packer(buffer.type, rank, target), target).complete());
  }
  writer.add(entry, target, std::move(build), ports_of(lowered.plan),
             {weights.data<char>(), static_cast<std::size_t>(weights.size())});
}

}  // namespace

void export_library(const std::string& path, const std::vector<Export>& exports,
                    const std::vector<Target>& targets) {
  std::vector<std::string> names;
  for (const Export& each : exports) names.push_back(each.name);
  driver::LibraryWriter writer(path, names, targets);

  struct Job {
    std::size_t entry;
    const Target& target;
    Operator op;
    runtime::Plan plan;
  };
  std::vector<Job> jobs;
  for (std::size_t entry = 0; entry < exports.size(); ++entry) {
    for (const Target& target : targets) {
      if (const auto* model = std::get_if<ModelBuilder>(&exports[entry].what)) {
        add_model(writer, entry, *model, target);
      } else {
        graph::in_layer(names[entry], [&] {
          jobs.push_back({entry, target, std::get<0>(exports[entry].what)(target)});
        });
      }
    }
  }
  graph::in_parallel(jobs.size(), [&](std::size_t i) {
    Job& job = jobs[i];
    graph::in_layer(names[job.entry],
                    [&] { job.plan = driver::PlanBuilder(job.op, job.target).complete(); });
  });
  for (const Job& job : jobs) writer.add(job.entry, job.target, {{job.plan}}, job.plan.parameters);
  writer.write();
}

}  // namespace warpfold
