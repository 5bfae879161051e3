// The thread pool. A job is a count of independent tasks, and the calling thread works on it too.
//
// Each thread starts on its own run of tasks, which keeps its reads sequential, then steals from the ends of the
// others. A job ends when its tasks are done, not when every thread has turned up, so a thread that is asleep or has
// lost its core holds nobody back unless it is inside a task. Idle threads sleep.
//
// Where cores are shared, there is a thread for each of them, but only as many are at work as `Cores` allows.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "cores.h"

namespace kvbaton {

// Lets threads wait for a condition on atomics: briefly by spinning, as the next job is usually microseconds away.
class Signal {
 public:
  using Patience = std::chrono::nanoseconds;

  // `patience` is the waiter's own. It shrinks when spinning fails, as it does when threads share a core.
  template <class Condition>
  void wait(Patience& patience, Condition holds) {
    const auto deadline = std::chrono::steady_clock::now() + patience;
    while (!holds()) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      patience = std::max<Patience>(patience / 4, std::chrono::microseconds(4));
      std::unique_lock<std::mutex> lock(mutex_);
      ++num_asleep_;
      woken_.wait(lock, holds);
      --num_asleep_;
      return;
    }
    patience = std::min<Patience>(patience * 2, std::chrono::microseconds(200));
  }

  // Call it after making the condition true.
  void notify() {
    if (num_asleep_ == 0) return;
    mutex_.lock();  // after this a waiter is either asleep or yet to check
    mutex_.unlock();
    woken_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable woken_;
  std::atomic<int> num_asleep_{0};
};

class Threads {
 public:
  // Without `cores`, all of the threads are always at work.
  Threads(int max_size, std::shared_ptr<Cores> cores) : cores_(cores), queues_(max_size), size_(max_size) {
    try {
      for (int thread = 1; thread < max_size; ++thread) helpers_.emplace_back([this, thread] { serve(thread); });
    } catch (...) {
      stop();
      throw;
    }
  }
  ~Threads() { stop(); }

  // How many are at work. It changes only between ops.
  int size() const { return size_; }

  // Call it before each op.
  void claim_cores() {
    if (!cores_) return;
    num_wakes_ = cores_->num_wakes();
    const int allowance = cores_->claim();
    if (allowance == size_) return;
    size_ = allowance;
    resized_.notify();
  }

  // Call it after a run of ops.
  void release_cores() {
    if (cores_) cores_->release();
  }

  // Calls task(index, thread) for each index below `count`, and returns when all have ended. Tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    if (count <= 1 || size() == 1) {
      for (int index = 0; index < count; ++index) task(index, 0);
      return;
    }
    task_ = &task;
    call_ = [](const void* erased, int index, int thread) { (*static_cast<const Task*>(erased))(index, thread); };
    num_unfinished_ = count;
    for (uint64_t thread = 0; thread < uint64_t(size()); ++thread)
      queues_[thread].range = (count * thread / size()) | (count * (thread + 1) / size()) << 32;
    ++num_jobs_;
    started_.notify();
    work(0);
    finished_.wait(patience_, [this] { return num_unfinished_ == 0; });
  }

 private:
  struct alignas(128) Queue {
    std::atomic<uint64_t> range{0};  // the first task in the low half, the end in the high half

    bool take(bool from_front, int& index) {
      uint64_t seen = range;
      while (uint32_t(seen) < seen >> 32) {
        index = from_front ? uint32_t(seen) : (seen >> 32) - 1;
        if (range.compare_exchange_weak(seen, from_front ? seen + 1 : seen - (uint64_t(1) << 32))) return true;
      }
      return false;
    }
  };

  // A neighbour that wakes gets its cores back in mid-op. The threads that remain steal the tasks of those that stop.
  bool has_core(int thread) const {
    if (thread == 0 || !cores_) return true;
    return thread < (cores_->num_wakes() == num_wakes_ ? size() : std::min(size(), cores_->allowance()));
  }

  void work(int thread) {
    const int num_queues = size();
    int num_done = 0, index;
    for (int offset = 0; offset < num_queues; ++offset) {
      Queue& queue = queues_[(thread + offset) % num_queues];
      // The job is read only after a task is taken: it cannot be replaced until that task is reported below.
      for (; has_core(thread) && queue.take(offset == 0, index); ++num_done) call_(task_, index, thread);
    }
    if (num_done > 0 && (num_unfinished_ -= num_done) == 0) finished_.notify();
  }

  void serve(int thread) {
    Signal::Patience patience = std::chrono::microseconds(4);
    for (uint64_t seen = 0; !stopping_;) {
      Signal::Patience none{};
      resized_.wait(none, [&] { return thread < size_ || stopping_; });
      started_.wait(patience, [&] { return num_jobs_ != seen || stopping_; });
      seen = num_jobs_;
      work(thread);
    }
  }

  void stop() {
    stopping_ = true;
    resized_.notify();
    started_.notify();
    for (std::thread& helper : helpers_) helper.join();
  }

  const std::shared_ptr<Cores> cores_;
  std::vector<Queue> queues_;
  std::atomic<int> size_;
  std::atomic<uint32_t> num_wakes_{0};  // of `cores_`, as the op began
  std::vector<std::thread> helpers_;
  const void* task_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  alignas(128) std::atomic<uint64_t> num_jobs_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> num_unfinished_{0};
  alignas(128) Signal started_;
  Signal finished_, resized_;
  Signal::Patience patience_ = std::chrono::microseconds(4);
};

}  // namespace kvbaton
