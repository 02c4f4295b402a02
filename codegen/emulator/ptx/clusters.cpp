// A cluster's barrier, and the addresses of its other blocks' shared memory.
#include "codegen/emulator/ptx/decoder.h"

namespace warpfold::codegen::emulator::ptx {
namespace {

/// Its sources are an address and a rank. A generic address keeps its upper half.
template <class Address>
void run_mapa(Executor& warp, const Instruction& instruction) {
  const Launch& launch = warp.launch();
  Row<Address> mapped{};
  for_each_lane(warp.lanes(), [&](int lane) {
    const Address address = warp.read<Address>(instruction.source(0))[lane];
    const u32 rank = warp.read<u32>(instruction.source(1))[lane];
    const auto report = [&](Fault::Kind kind, const char* what) {
      warp.block().report(kind, instruction.site, warp.thread(lane),
                          [&] { return std::string(what); });
    };
    if (rank >= static_cast<u32>(launch.cluster))
      return report(Fault::Kind::out_of_range, "names a block outside its cluster");
    if (launch.strict && static_cast<int>(rank) != warp.rank() && !warp.has_met_cluster()) {
      report(Fault::Kind::race,
             "uses another block's memory before a barrier shows that it has started");
    }
    const u32 window = static_cast<u32>(address) / Launch::window_bytes * Launch::window_bytes;
    mapped[lane] = address - window + launch.shared_window(static_cast<int>(rank));
  });
  warp.write(instruction.result(), mapped);
}

void decode_mapa(Decoder& d) {
  d.needs(90);
  d.take("shared::cluster");
  const Type type = d.take_type("u32 u64");
  d.result(type, d.compute(type.bits == 32 ? run_mapa<u32> : run_mapa<u64>, width_for(type),
                           {d.source(1, type), d.source(2, types::b32)}));
}

}  // namespace

void decode_cluster_barrier(Decoder& d) {
  d.needs(90);
  const bool waits = d.take_one("arrive wait") == 1;
  d.take(waits ? "acquire" : "release");
  d.take("aligned");
  d.emit(Executor::wait_at_barrier, {}, {},
         d.keep(waits ? BarrierKind::cluster_wait : BarrierKind::cluster_arrive));
}

void add_clusters(Opcodes& table) { table.any["mapa"] = decode_mapa; }

}  // namespace warpfold::codegen::emulator::ptx
