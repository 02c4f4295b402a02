#include <warpfold/dlpack.h>

#include "tests/schedules/operators/views/fixture.h"
#include "tests/schedules/operators/views/producer.h"

namespace warpfold::test {
namespace {

using testing::ElementsAre;

template <class Managed>
class DlPack : public testing::Test {
 protected:
  static Managed* exported(const Array& array, const Handover& handover = {}) {
    if constexpr (std::is_same_v<Managed, DLManagedTensor>) {
      return to_dlpack(array, handover);
    } else {
      return to_dlpack_versioned(array, handover);
    }
  }

  /// Elements 3 to 6 of `b`.
  Managed* produced() {
    Managed* const tensor = produce<Managed>(b.data(), 4, {kDLCPU, 0}, [this] { ++released; });
    tensor->dl_tensor.byte_offset = 12;
    return tensor;
  }

  const Array b = counting({16});
  int released = 0;
};
using BothForms = testing::Types<DLManagedTensor, DLManagedTensorVersioned>;
TYPED_TEST_SUITE(DlPack, BothForms);

TYPED_TEST(DlPack, AnOffsetSurvivesARoundTripAndTheDeleterRunsLast) {
  Array imported = from_dlpack(this->produced());
  EXPECT_EQ(imported.data<float>(), this->b.template data<float>() + 3);
  EXPECT_THAT(imported.values(), ElementsAre(3, 4, 5, 6));
  Array again = from_dlpack(this->exported(imported));
  imported = {};
  EXPECT_THAT(again.values(), ElementsAre(3, 4, 5, 6));
  Array part = again.slice(0, 1, 2);
  again = {};
  EXPECT_EQ(this->released, 0);
  part = {};
  EXPECT_EQ(this->released, 1);
}

TYPED_TEST(DlPack, ARejectedTensorIsReleasedOnce) {
  const std::vector<std::pair<std::string, void (*)(DLTensor&)>> faults{
      {"8 bits and 1 lanes", [](DLTensor& t) { t.dtype.bits = 8; }},
      {"4 lanes", [](DLTensor& t) { t.dtype.lanes = 4; }},
      {"device type 8", [](DLTensor& t) { t.device.device_type = kDLMetal; }},
      {"negative rank", [](DLTensor& t) { t.ndim = -1; }},
      {"size is negative", [](DLTensor& t) { t.shape[0] = -4; }},
      {"pointer is null", [](DLTensor& t) { t.data = nullptr; }}};
  for (const auto& [message, spoil] : faults) {
    const auto import_spoilt = [&] {
      TypeParam* const tensor = this->produced();
      spoil(tensor->dl_tensor);
      from_dlpack(tensor);
    };
    EXPECT_THAT(import_spoilt, refused(message));
    EXPECT_EQ(std::exchange(this->released, 0), 1) << message;
  }
  EXPECT_THAT([] { from_dlpack(static_cast<TypeParam*>(nullptr)); }, refused("null pointer"));
}

TYPED_TEST(DlPack, ANullDeleterIsSkipped) {
  TypeParam* const tensor = this->produced();
  const auto deleter = std::exchange(tensor->deleter, nullptr);
  EXPECT_THAT(from_dlpack(tensor).values(), ElementsAre(3, 4, 5, 6));
  EXPECT_EQ(this->released, 0);
  deleter(tensor);
}

TYPED_TEST(DlPack, AnExportDescribesTheViewAndKeepsItsMemory) {
  TypeParam* const tensor =
      this->exported(from_dlpack(this->produced()).reverse(0).broadcast({2, 4}));
  const DLTensor& t = tensor->dl_tensor;
  EXPECT_EQ(static_cast<char*>(t.data) + t.byte_offset, this->b.template data<char>() + 24);
  EXPECT_THAT(Sizes(t.shape, t.shape + t.ndim), ElementsAre(2, 4));
  EXPECT_THAT(Sizes(t.strides, t.strides + t.ndim), ElementsAre(0, -1));
  EXPECT_EQ(t.device.device_type, kDLCPU);
  EXPECT_EQ(this->released, 0);
  tensor->deleter(tensor);
  EXPECT_EQ(this->released, 1);
}

TYPED_TEST(DlPack, EveryTypeHasItsCode) {
  const std::vector<std::pair<DType, int>> codes{{i8, 0},  {i64, 0},  {u16, 1},
                                                 {f16, 2}, {f64, 2},  {bf16, 4},
                                                 {c64, 5}, {c128, 5}, {boolean, 6}};
  for (const auto& [type, code] : codes) {
    for (const Sizes& shape : {Sizes{}, Sizes{0, 3}}) {
      TypeParam* const tensor = this->exported(Array(shape, type));
      EXPECT_EQ(tensor->dl_tensor.dtype.code, code);
      EXPECT_EQ(tensor->dl_tensor.dtype.bits, 8 * type.bytes());
      const Array back = from_dlpack(tensor);
      EXPECT_EQ(back.type(), type);
      EXPECT_EQ(back.shape(), shape);
    }
  }
}

TYPED_TEST(DlPack, RefusesWhatItCannotSay) {
  EXPECT_THAT([&] { this->exported(Array({2}, c64).conjugate()); }, refused("conjugated view"));
  EXPECT_THAT([&] { this->exported(this->b, {.consumer = 1}); }, refused("the CPU has no streams"));
  EXPECT_THAT([&] { this->exported(Array()); }, refused("has no data"));
  EXPECT_EQ(dlpack_stream_code(Device{}), std::nullopt);
}

using VersionedDlPack = DlPack<DLManagedTensorVersioned>;

TEST_F(VersionedDlPack, TakesAnyMinorVersionButNoOtherMajorOne) {
  DLManagedTensorVersioned* tensor = produced();
  tensor->version = {1, 9};
  EXPECT_EQ(from_dlpack(tensor).size(), 4);
  const auto import_newer = [&] {
    tensor = produced();
    tensor->version = {2, 0};
    from_dlpack(tensor);
  };
  EXPECT_THAT(import_newer, refused("DLPack version 2.0"));
  EXPECT_EQ(released, 2);
}

TEST_F(VersionedDlPack, AReadOnlyTensorStaysSo) {
  DLManagedTensorVersioned* const tensor = produced();
  tensor->flags = 1;
  const Array part = from_dlpack(tensor).slice(0, 0, 2);
  EXPECT_THAT([&] { map_into(part, {0}, same); }, refused("read-only"));
  EXPECT_THAT([&] { to_dlpack(part); }, refused("Use to_dlpack_versioned"));
  DLManagedTensorVersioned* const lent = to_dlpack_versioned(part);
  EXPECT_EQ(lent->flags, 1);
  EXPECT_EQ(lent->version.major, 1);
  lent->deleter(lent);
}

}  // namespace
}  // namespace warpfold::test
