#include "gpu/work_queue.h"

#include <future>
#include <utility>

#include "base/assert.h"
#include "core/model/errors.h"

namespace embank::gpu {

// The trips in flight: one each being packed, uploaded, worked on, and downloaded or unpacked.
constexpr std::size_t kTrips = 4;

// The host runs at most two laps ahead. Otherwise the driver's queue could fill, and a launch would
// block while it holds a caller's arrays.
constexpr std::size_t kLaunchesPerLap = 64;

template <class Work>
void WorkQueue::unless_lost(Work work) {
  if (failure()) return;
  const std::optional<Error> error = failure_of(work);
  if (!error) return;
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  failure_ = Error(ErrorKind::unavailable,
                   concat(device_name(device_), " has failed, and its rows are lost until the ",
                          "process is restarted: ", error->what()));
}

// The trip that is being put together.
class WorkQueue::Packer final : public Trip {
 public:
  explicit Packer(WorkQueue& queue) : queue_(queue) {}

  Staging stage(std::size_t in_bytes, std::size_t out_bytes) override {
    EMBANK_ASSERT(std::max(in_bytes, out_bytes) <= queue_.trip_bytes_);
    if (std::max(in_bytes_ + in_bytes, out_bytes_ + out_bytes) > queue_.trip_bytes_) send();
    if (return_.buffers == nullptr) {
      std::unique_lock lock(queue_.mutex_);
      queue_.submitter_wake_.wait(lock, [&] { return !queue_.idle_buffers_.empty(); });
      return_.buffers = queue_.idle_buffers_.back();
      queue_.idle_buffers_.pop_back();
    }
    const Buffers& buffers = *return_.buffers;
    const std::size_t in = std::exchange(in_bytes_, in_bytes_ + aligned(in_bytes));
    const std::size_t out = std::exchange(out_bytes_, out_bytes_ + aligned(out_bytes));
    return {buffers.host_in.get() + in, buffers.device_in->data() + in,
            buffers.device_out->data() + out, buffers.host_out.get() + out};
  }

  void launch(Launch launch) override {
    if (return_.buffers != nullptr) return launches_.push_back(std::move(launch));
    if (++launched_ % kLaunchesPerLap == 0) finish_lap();
    launch(queue_.kernels_.get());
  }

  void on_return(std::function<void()> unpack) override {
    return_.unpacks.push_back(std::move(unpack));
  }

  void take(Item item) {
    if (item.job) return queue_.unless_lost([&] { item.job(*this); });
    if (!item.until_finished && launches_.empty()) return item.done(queue_.failure());
    return_.callbacks.push_back(std::move(item.done));
  }

  void send() {
    if (return_.buffers == nullptr && return_.unpacks.empty() && return_.callbacks.empty()) return;
    queue_.unless_lost([&] { copy_and_launch(); });
    launches_.clear();
    in_bytes_ = out_bytes_ = 0;
    const std::lock_guard lock(queue_.mutex_);
    queue_.returns_.push_back(std::exchange(return_, {}));
    queue_.completer_wake_.notify_one();
  }

 private:
  void finish_lap() {
    if (lap_) check(cudaEventSynchronize(lap_.get()));
    if (!lap_) lap_ = make_event();
    check(cudaEventRecord(lap_.get(), queue_.kernels_.get()));
  }

  void copy_and_launch() {
    const Buffers* const buffers = return_.buffers;
    cudaStream_t last = queue_.kernels_.get();
    if (in_bytes_ > 0) {
      check(cudaMemcpyAsync(buffers->device_in->data(), buffers->host_in.get(), in_bytes_,
                            cudaMemcpyHostToDevice, queue_.uploads_.get()));
      order(queue_.uploads_.get(), queue_.handover_, last);
    }
    for (const Launch& launch : launches_) launch(last);
    launches_.clear();  // What they free is then free by the time that the trip is back.
    if (out_bytes_ > 0) {
      order(last, queue_.handover_, queue_.downloads_.get());
      last = queue_.downloads_.get();
      check(cudaMemcpyAsync(buffers->host_out.get(), buffers->device_out->data(), out_bytes_,
                            cudaMemcpyDeviceToHost, last));
    }
    return_.arrived = make_event();
    check(cudaEventRecord(return_.arrived.get(), last));
  }

  WorkQueue& queue_;
  std::size_t in_bytes_ = 0;
  std::size_t out_bytes_ = 0;
  std::vector<Launch> launches_;
  Return return_;
  std::size_t launched_ = 0;
  Event lap_;
};

WorkQueue::WorkQueue(Device device, const MemoryPool& pool, std::size_t trip_bytes)
    : device_(device), trip_bytes_(aligned(trip_bytes)), buffers_(kTrips) {
  const CurrentDevice current(device);
  kernels_ = make_stream();
  uploads_ = make_stream();
  downloads_ = make_stream();
  handover_ = make_event();
  for (Buffers& buffers : buffers_) {
    buffers.host_in = make_pinned(trip_bytes_);
    buffers.host_out = make_pinned(trip_bytes_);
    buffers.device_in = pool.allocate(trip_bytes_, stream());
    buffers.device_out = pool.allocate(trip_bytes_, stream());
    // The gaps between staged arrays are copied too.
    check(cudaMemsetAsync(buffers.device_out->data(), 0, trip_bytes_, kernels_.get()));
    idle_buffers_.push_back(&buffers);
  }
  check(cudaStreamSynchronize(kernels_.get()));
  submitter_ = std::thread([this] { submit_all(); });
  completer_ = std::thread([this] { complete_all(); });
}

WorkQueue::~WorkQueue() {
  const auto stop = [&](bool& flag, std::condition_variable& wake, std::thread& thread) {
    std::unique_lock lock(mutex_);
    flag = true;
    wake.notify_one();
    lock.unlock();
    thread.join();
  };
  stop(no_more_items_, submitter_wake_, submitter_);
  stop(no_more_returns_, completer_wake_, completer_);
  buffers_.clear();
  cudaStreamSynchronize(kernels_.get());
}

DeviceStream WorkQueue::stream() const {
  return {device_, reinterpret_cast<std::uintptr_t>(kernels_.get())};
}

void WorkQueue::enqueue(Item item) {
  const std::lock_guard lock(mutex_);
  items_.push_back(std::move(item));
  submitter_wake_.notify_one();
}

void WorkQueue::launch(Launch launch) {
  add([launch = std::move(launch)](Trip& trip) mutable { trip.launch(std::move(launch)); });
}

void WorkQueue::wait_until_finished() {
  const auto finished = std::make_shared<std::promise<void>>();
  const std::future<void> future = finished->get_future();
  when_finished([finished](const std::optional<Error>&) { finished->set_value(); });
  future.wait();
}

std::optional<Error> WorkQueue::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void WorkQueue::check_intact() const {
  if (const std::optional<Error> error = failure()) throw Error(*error);
}

void WorkQueue::submit_all() {
  std::optional<CurrentDevice> current;
  unless_lost([&] { current.emplace(device_); });
  Packer packer(*this);
  while (true) {
    std::unique_lock lock(mutex_);
    submitter_wake_.wait(lock, [&] { return no_more_items_ || !items_.empty(); });
    if (items_.empty()) return;
    std::deque<Item> items = std::exchange(items_, {});
    lock.unlock();
    for (Item& item : items) packer.take(std::exchange(item, {}));
    packer.send();
  }
}

void WorkQueue::complete_all() {
  std::optional<CurrentDevice> current;
  unless_lost([&] { current.emplace(device_); });
  while (true) {
    std::unique_lock lock(mutex_);
    completer_wake_.wait(lock, [&] { return no_more_returns_ || !returns_.empty(); });
    if (returns_.empty()) return;
    Return trip = std::move(returns_.front());
    returns_.pop_front();
    lock.unlock();

    unless_lost([&] {
      check(cudaEventSynchronize(trip.arrived.get()));
      for (const auto& unpack : trip.unpacks) unpack();
    });
    trip.unpacks.clear();
    if (trip.buffers != nullptr) {
      const std::lock_guard relock(mutex_);
      idle_buffers_.push_back(trip.buffers);
      submitter_wake_.notify_one();
    }
    // Each is destroyed before the next runs, so a waiter knows that earlier ones hold nothing.
    for (Done& done : trip.callbacks) std::exchange(done, nullptr)(failure());
  }
}

}  // namespace embank::gpu
