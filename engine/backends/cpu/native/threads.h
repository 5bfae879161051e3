// The thread pool. A job is a count of independent tasks, and the calling thread works on it too.
//
// Each thread starts on its own run of tasks, which keeps its reads sequential, then steals from the ends of the
// others. A job ends when its tasks are done, not when every thread has turned up, so a thread that is asleep or has
// lost its core holds nobody back unless it is inside a task. Idle threads sleep.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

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
  explicit Threads(int size) : queues_(size) {
    try {
      for (int thread = 1; thread < size; ++thread) helpers_.emplace_back([this, thread] { serve(thread); });
    } catch (...) {
      stop();
      throw;
    }
  }
  ~Threads() { stop(); }

  int size() const { return int(queues_.size()); }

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
    for (uint64_t thread = 0; thread < queues_.size(); ++thread)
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

  void work(int thread) {
    int num_done = 0, index;
    for (int offset = 0; offset < size(); ++offset)
      // The job is read only after a task is taken: it cannot be replaced until that task is reported below.
      for (; queues_[(thread + offset) % size()].take(offset == 0, index); ++num_done) call_(task_, index, thread);
    if (num_done > 0 && (num_unfinished_ -= num_done) == 0) finished_.notify();
  }

  void serve(int thread) {
    Signal::Patience patience = std::chrono::microseconds(4);
    for (uint64_t seen = 0; !stopping_;) {
      started_.wait(patience, [&] { return num_jobs_ != seen || stopping_; });
      seen = num_jobs_;
      work(thread);
    }
  }

  void stop() {
    stopping_ = true;
    started_.notify();
    for (std::thread& helper : helpers_) helper.join();
  }

  std::vector<Queue> queues_;
  std::vector<std::thread> helpers_;
  const void* task_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;
  alignas(128) std::atomic<uint64_t> num_jobs_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> num_unfinished_{0};
  alignas(128) Signal started_;
  Signal finished_;
  Signal::Patience patience_ = std::chrono::microseconds(4);
};

}  // namespace kvbaton
