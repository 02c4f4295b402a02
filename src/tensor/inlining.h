// Inlining elementwise stages into their readers, and the cost model that says when it pays. The
// automatic schedule and the compiler of models both use it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <set>
#include <unordered_map>
#include <vector>

#include "tensor/definition.h"

namespace warpfold::tensor {

/// A rough count of the instructions for each element, not counting arithmetic on indices.
int cost_of(const Definition& stage);
/// Whether computing an element of an elementwise stage again costs less than storing it.
bool is_cheap(const Definition& stage);

/// Whether some loop of `reader` would evaluate the read again at the same index.
bool is_repeated(const Definition& reader, const Expr& read);

/// Whether a stage can share its kernel with no stage that is not inlined. A scatter writes where
/// its data says, a fold takes its steps in turn, and a reversed scan's threads hold other elements
/// than their neighbours'.
bool stands_alone(const Definition& stage);

/// What inlining a stage into all its readers would do, from best to worst.
enum class Inlining : std::uint8_t {
  free,                ///< The stage is a view, or a cheap formula of its indices alone.
  moves_work,          ///< Each element is computed once, as before.
  repeats_cheap_work,  ///< The stage is cheap, and few loads are repeated.
  repeats_costly_work,
};

/// Takes the stages last first, so that each is judged by the readers that it will really have.
/// The caller passes each position in turn to `keep` or to `substitute`, or skips a dead stage.
/// The time is linear in the number of stages, as long as `fits` is heeded.
class Inliner {
 public:
  struct Stage {
    Definition* definition;
    std::vector<Tensor> results;  ///< What its readers call each of its values.
  };
  /// Is applied to each value that is substituted into `reader`.
  using Simplify = std::function<Expr(const Expr& value, const Definition& reader)>;

  /// Each stage comes after those that it reads.
  explicit Inliner(std::vector<Stage> stages);

  /// The kept stages that read this one, directly or through inlined ones.
  std::set<std::size_t> readers_of(std::size_t stage) const;
  /// For an elementwise stage.
  Inlining judge(std::size_t stage) const;
  /// Whether its readers would stay small enough to compile quickly.
  bool fits(std::size_t stage) const;

  void keep(std::size_t stage);
  /// Rewrites the definitions of its readers.
  void substitute(std::size_t stage, const Simplify& simplify = {});

 private:
  /// What has been inlined into a stage.
  struct Growth {
    int stages = 0;
    int cost = 0;
  };

  /// Which of the stage's values `e` reads; -1 if none.
  int value_read(std::size_t stage, const Expr& e) const;
  Growth growth_with(std::size_t stage, std::size_t reader) const;
  void note_reads(const Expr& e, std::size_t reader);

  std::vector<Stage> stages_;
  std::vector<Growth> growth_;
  std::unordered_map<const void*, std::set<std::size_t>> readers_;  ///< By the definition read.
};

}  // namespace warpfold::tensor
