#include "gpu/transfer.h"

#include <cstring>

namespace embank::gpu {
namespace {

using Way = Matrices::Way;

// False if the caller has taken its arrays back.
template <class Work>
bool with_arrays(const std::shared_ptr<LentMemory>& lent, Work work) {
  if (lent) return lent->use(work);
  work();
  return true;
}

// Between the piece's rows of the caller's matrices, and the same rows packed.
void copy_rows(Selection piece, const Matrices& matrices, const Pointers& packed) {
  matrices.for_each([&](std::size_t m) {
    const std::size_t row_bytes = matrices.row_bytes[m];
    const std::size_t together = piece.positions == nullptr ? piece.size() : 1;
    for (std::size_t i = 0; i < piece.size(); i += together) {
      std::byte* const theirs = matrices.data[m] + piece.position(i) * row_bytes;
      std::byte* const ours = packed[m] + i * row_bytes;
      const bool in = matrices.way == Way::in;
      std::memcpy(in ? ours : theirs, in ? theirs : ours, together * row_bytes);
    }
  });
}

void from_host(Gpu& gpu, const Batch& batch, const Matrices& matrices, Kernels kernels) {
  const std::size_t most = matrices.rows_per_trip(gpu.sizes(), sizeof(Id));
  gpu.queue().add([=,
                   kernels = std::make_shared<Kernels>(std::move(kernels))](WorkQueue::Trip& trip) {
    for_each_slice(batch, most, [&](Selection piece) {
      const std::size_t count = piece.size();
      const bool in = matrices.way == Way::in;
      const std::size_t id_bytes = aligned(count * sizeof(Id));
      const std::size_t bytes = matrices.packed_bytes(count);
      const WorkQueue::Staging at = trip.stage(id_bytes + (in ? bytes : 0), in ? 0 : bytes);
      const Pointers on_host = matrices.packed_at(in ? at.host_in + id_bytes : at.host_out, count);
      const Pointers on_gpu =
          matrices.packed_at(in ? at.device_in + id_bytes : at.device_out, count);
      const bool packed = with_arrays(batch.lent, [&] {
        std::memcpy(at.host_in, piece.ids.data(), piece.ids.size_bytes());
        if (in) copy_rows(piece, matrices, on_host);
      });
      if (!packed) return;
      trip.launch([=](cudaStream_t stream) {
        (*kernels)(stream, {reinterpret_cast<const Id*>(at.device_in), count}, on_gpu);
      });
      if (in) return;
      trip.on_return([=, lent = batch.lent] {
        with_arrays(lent, [&] { copy_rows(piece, matrices, on_host); });
      });
    });
  });
}

Pointers rows_of(Selection piece, const Matrices& matrices) {
  Pointers rows{};
  matrices.for_each(
      [&](std::size_t m) { rows[m] = matrices.data[m] + piece.first * matrices.row_bytes[m]; });
  return rows;
}

// By copies, which work between any two GPUs and for any allocator's memory.
void from_peer(Gpu& gpu, const Batch& batch, const Matrices& matrices, const Kernels& kernels,
               cudaStream_t stream) {
  const Device here = gpu.device();
  const Device there = batch.device->stream.device;
  std::byte* const ids = gpu.workspace().peer_arrays;
  for_each_slice(batch, matrices.rows_per_trip(gpu.sizes(), sizeof(Id)), [&](Selection piece) {
    const std::size_t count = piece.size();
    const Pointers ours = matrices.packed_at(ids + aligned(count * sizeof(Id)), count);
    const Pointers theirs = rows_of(piece, matrices);
    const auto copy_all = [&](const Pointers& to, Device target, const Pointers& from,
                              Device source) {
      matrices.for_each([&](std::size_t m) {
        const std::size_t bytes = count * matrices.row_bytes[m];
        check(cudaMemcpyPeerAsync(to[m], target, from[m], source, bytes, stream));
      });
    };
    check(cudaMemcpyPeerAsync(ids, here, piece.ids.data(), there, count * sizeof(Id), stream));
    if (matrices.way == Way::in) copy_all(ours, here, theirs, there);
    kernels(stream, {reinterpret_cast<const Id*>(ids), count}, ours);
    if (matrices.way == Way::out) copy_all(theirs, there, ours, here);
  });
}

}  // namespace

std::size_t Matrices::rows_per_trip(const Sizes& sizes, std::size_t extra) const {
  std::size_t bytes = extra;
  for_each([&](std::size_t m) { bytes += row_bytes[m]; });
  const std::size_t padding = (data.size() + 2) * WorkQueue::kAlignment;
  return std::clamp<std::size_t>((sizes.trip_bytes - padding) / bytes, 1, sizes.piece_ids);
}

std::size_t Matrices::packed_bytes(std::size_t count) const {
  std::size_t bytes = 0;
  for_each([&](std::size_t m) { bytes += aligned(count * row_bytes[m]); });
  return bytes;
}

Pointers Matrices::packed_at(std::byte* start, std::size_t count) const {
  Pointers packed{};
  for_each([&](std::size_t m) {
    packed[m] = start;
    start += aligned(count * row_bytes[m]);
  });
  return packed;
}

void launch_on_batch(Gpu& gpu, const Batch& batch, WorkQueue::Launch launch) {
  gpu.queue().launch([&gpu, batch, launch = std::move(launch)](cudaStream_t stream) {
    with_arrays(batch.lent, [&] {
      auto* const ready = static_cast<cudaEvent_t>(batch.device->ready.get());
      if (ready != nullptr) check(cudaStreamWaitEvent(stream, ready, 0));
      launch(stream);
      // Even a caller that gives up after this cannot reuse the arrays too early.
      if (ready != nullptr) gpu.hand_over_to(batch.device->stream);
    });
  });
}

void for_each_piece(Gpu& gpu, const Batch& batch, const Matrices& matrices, Kernels kernels) {
  if (batch.size() == 0) return;
  if (!batch.device) return from_host(gpu, batch, matrices, std::move(kernels));
  launch_on_batch(gpu, batch, [=, &gpu, kernels = std::move(kernels)](cudaStream_t stream) {
    if (batch.device->stream.device != gpu.device()) {
      return from_peer(gpu, batch, matrices, kernels, stream);
    }
    for_each_slice(batch, gpu.sizes().piece_ids,
                   [&](Selection piece) { kernels(stream, piece.ids, rows_of(piece, matrices)); });
  });
}

}  // namespace embank::gpu
