// How the processes on one host divide its cores: equally among those that are computing right now.
//
// They share a table of leases. A process renews its lease before each op, and cuts it short when it has run its ops.
// Nobody joins, leaves or locks, so one that dies or freezes in mid-step only counts as busy for a second more.
//
// A step that must end on time was sized for the cores that it began with, so it may hold them. A neighbour that wakes
// then waits for that step, though never past the time by which it was to end.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <system_error>
#include <thread>

namespace kvbaton {

// It starts as zeros. Times are by the steady clock, which is the same in all of a host's processes.
struct LeaseTable {
  static constexpr int kMaxSeats = 1024;

  struct Seat {
    std::atomic<int64_t> lease_end_ns, hold_end_ns;
    std::atomic<int> num_held;
  };

  alignas(128) std::atomic<uint32_t> num_wakes;  // how often a process has gone from idle to busy
  std::atomic<int> num_seats;                    // that have ever been used
  alignas(128) Seat seats[kMaxSeats];
};

// One process's use of the table. The thread that runs its ops may call anything, and the others what is const.
class Cores {
 public:
  // The file holds the table. The first process to have it finds it empty.
  Cores(int file, int num_cores) : table_(map_table(file)), num_cores_(num_cores) {}
  ~Cores() { munmap(&table_, sizeof(LeaseTable)); }

  // Around a step.

  // The part of the cores that an op would get now.
  double part() {
    offered_ = share(now_ns());
    return offered_.num_cores / num_cores_;
  }

  // Keeps the cores that `part` last found, for that long or until the next call.
  void hold(double seconds) {
    num_held_ = offered_.num_threads;
    hold_end_ns_ = now_ns() + int64_t(std::min(seconds, kMaxHoldS) * 1e9);
  }

  // A clock that runs slow by the part of the cores that the process lacks.
  double core_time_s() {
    account();
    return core_ns_ / num_cores_ / 1e9;
  }

  // Around an op.

  // Call it before each op. Returns how many threads may work on it.
  int claim() {
    for (;;) {
      const int64_t now = account();
      take_lease(now);
      const Share own = share(now);
      if (holds_more(own, now)) {
        num_in_use_ = num_held_;
        return num_held_;
      }
      num_in_use_ = own.is_held_by_another ? 0 : own.num_cores;
      if (!own.is_held_by_another) return own.num_threads;
      std::this_thread::sleep_for(kPoll);
    }
  }

  // If this has changed since `claim`, so may the allowance have.
  uint32_t num_wakes() const { return table_.num_wakes; }

  int allowance() const {
    const int64_t now = now_ns();
    const Share own = share(now);
    return holds_more(own, now) ? num_held_.load() : own.num_threads;
  }

  // Call it after a run of ops.
  void release() { renew(account() + kLingerNs); }

 private:
  static constexpr int64_t kOpNs = 1'000'000'000;
  static constexpr int64_t kLingerNs = 5'000'000;  // sampling and planning the next step need a core too
  static constexpr double kMaxHoldS = 1;
  static constexpr std::chrono::microseconds kPoll{500};

  struct Share {
    int num_threads;
    double num_cores;  // under one, if the busy processes outnumber the cores
    bool is_held_by_another;
  };

  static LeaseTable& map_table(int file) {
    void* table = MAP_FAILED;
    if (ftruncate(file, sizeof(LeaseTable)) == 0)
      table = mmap(nullptr, sizeof(LeaseTable), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (table == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "cores cannot be shared");
    return *static_cast<LeaseTable*>(table);
  }

  static int64_t now_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  // Spare cores go to the first seats.
  Share share(int64_t now) const {
    const int own_seat = seat_, num_seats = table_.num_seats;
    int num_busy = 1, num_before = 0, most_held = 0;
    for (int index = 0; index < num_seats; ++index) {
      const LeaseTable::Seat& seat = table_.seats[index];
      if (seat.lease_end_ns <= now || (index == own_seat && lease_end_ns_ > now)) continue;
      ++num_busy;
      num_before += index < own_seat;
      if (seat.hold_end_ns > now) most_held = std::max<int>(most_held, seat.num_held);
    }
    const bool is_held_by_another = most_held > (num_cores_ + num_busy - 1) / num_busy;
    if (num_busy > num_cores_) return {1, double(num_cores_) / num_busy, is_held_by_another};
    const int num_threads = num_cores_ / num_busy + (num_before < num_cores_ % num_busy);
    return {num_threads, double(num_threads), is_held_by_another};
  }

  bool holds_more(const Share& own, int64_t now) const { return hold_end_ns_ > now && num_held_ > own.num_threads; }

  // With every seat taken, the process goes uncounted by the others.
  void take_lease(int64_t now) {
    const bool was_idle = lease_end_ns_ <= now;
    if (!renew(now + kOpNs) && !take_seat(now)) return;
    table_.seats[seat_].num_held = num_held_.load();
    table_.seats[seat_].hold_end_ns = hold_end_ns_.load();
    if (was_idle) ++table_.num_wakes;
  }

  // Fails if the lease has run out and another process has taken the seat.
  bool renew(int64_t end_ns) {
    int64_t expected = lease_end_ns_;
    if (!table_.seats[seat_].lease_end_ns.compare_exchange_strong(expected, end_ns)) return false;
    lease_end_ns_ = end_ns;
    return true;
  }

  bool take_seat(int64_t now) {
    for (int index = 0; index < LeaseTable::kMaxSeats; ++index) {
      std::atomic<int64_t>& lease_end_ns = table_.seats[index].lease_end_ns;
      int64_t seen_ns = lease_end_ns;
      if (seen_ns > now || !lease_end_ns.compare_exchange_strong(seen_ns, now + kOpNs)) continue;
      seat_ = index;
      lease_end_ns_ = now + kOpNs;
      for (int seen = table_.num_seats; seen <= index;) table_.num_seats.compare_exchange_weak(seen, index + 1);
      return true;
    }
    return false;
  }

  // Brings the core time up to date, and returns the real time.
  int64_t account() {
    const int64_t now = now_ns();
    core_ns_ += (now - accounted_ns_) * num_in_use_;
    return accounted_ns_ = now;
  }

  LeaseTable& table_;
  const int num_cores_;

  // What the process has last written to its seat, or is about to.
  std::atomic<int> seat_{LeaseTable::kMaxSeats - 1}, num_held_{0};
  std::atomic<int64_t> lease_end_ns_{-1}, hold_end_ns_{0};

  Share offered_{};
  double num_in_use_ = num_cores_;  // by the latest op
  int64_t accounted_ns_ = now_ns();
  double core_ns_ = 0;
};

}  // namespace kvbaton
