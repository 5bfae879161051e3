// How the processes on one host divide its cores: equally among those that are computing right now.
//
// They share a table of leases. A process renews its lease before each op, and cuts it short when it has run its ops.
// Nobody joins, leaves, locks or waits, so one that dies or freezes in mid-step only counts as busy for a second more.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <system_error>

namespace kvbaton {

// It starts as zeros.
struct LeaseTable {
  static constexpr int kMaxSeats = 1024;

  alignas(128) std::atomic<uint32_t> num_wakes;  // how often a process has gone from idle to busy
  std::atomic<int> num_seats;                    // that have ever been used
  alignas(128) std::atomic<int64_t> ends_ns[kMaxSeats];
};

// One process's use of the table. The thread that runs its ops may call anything, and the others what is const.
class Cores {
 public:
  // The file holds the table. The first process to have it finds it empty.
  Cores(int file, int num_cores) : table_(map_table(file)), num_cores_(num_cores) {}
  ~Cores() { munmap(&table_, sizeof(LeaseTable)); }

  uint32_t num_wakes() const { return table_.num_wakes; }

  // How many threads the process may have at work now.
  int allowance() const { return share(now_ns()).num_threads; }

  // Call it before each op. Returns the allowance.
  int claim() {
    const int64_t now = account();
    const bool was_idle = end_ns_ <= now;
    if (!renew(now + kOpNs)) take_seat(now);
    if (was_idle) ++table_.num_wakes;
    const Share own = share(now);
    num_in_use_ = own.num_cores;
    return own.num_threads;
  }

  // Call it after a run of ops.
  void release() { renew(account() + kLingerNs); }

  // A clock that runs slow by the part of the cores that the process lacks.
  double core_time_s() {
    account();
    return core_ns_ / num_cores_ / 1e9;
  }

 private:
  static constexpr int64_t kOpNs = 1'000'000'000;
  static constexpr int64_t kLingerNs = 5'000'000;  // sampling and planning the next step need a core too

  struct Share {
    int num_threads;
    double num_cores;  // under one, if the busy processes outnumber the cores
  };

  static LeaseTable& map_table(int file) {
    void* table = MAP_FAILED;
    if (ftruncate(file, sizeof(LeaseTable)) == 0)
      table = mmap(nullptr, sizeof(LeaseTable), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (table == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "cores cannot be shared");
    return *static_cast<LeaseTable*>(table);
  }

  // The steady clock is the same in all of a host's processes.
  static int64_t now_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  Share share(int64_t now) const {
    const int own_seat = seat_, num_seats = table_.num_seats;
    int num_busy = 1, num_before = 0;
    for (int seat = 0; seat < num_seats; ++seat) {
      if (seat == own_seat || table_.ends_ns[seat] <= now) continue;
      ++num_busy;
      num_before += seat < own_seat;
    }
    if (num_busy > num_cores_) return {1, double(num_cores_) / num_busy};
    const int num_threads = num_cores_ / num_busy + (num_before < num_cores_ % num_busy);
    return {num_threads, double(num_threads)};
  }

  // Fails if the lease has run out and another process has taken the seat.
  bool renew(int64_t end_ns) {
    int64_t expected = end_ns_;
    if (!table_.ends_ns[seat_].compare_exchange_strong(expected, end_ns)) return false;
    end_ns_ = end_ns;
    return true;
  }

  // With every seat taken, the process goes uncounted by the others.
  void take_seat(int64_t now) {
    for (int seat = 0; seat < LeaseTable::kMaxSeats; ++seat) {
      int64_t end_ns = table_.ends_ns[seat];
      if (end_ns > now || !table_.ends_ns[seat].compare_exchange_strong(end_ns, now + kOpNs)) continue;
      seat_ = seat;
      end_ns_ = now + kOpNs;
      for (int seen = table_.num_seats; seen <= seat;) table_.num_seats.compare_exchange_weak(seen, seat + 1);
      return;
    }
  }

  // Brings the core time up to date, and returns the real time.
  int64_t account() {
    const int64_t now = now_ns();
    core_ns_ += (now - accounted_ns_) * num_in_use_;
    return accounted_ns_ = now;
  }

  LeaseTable& table_;
  const int num_cores_;
  std::atomic<int> seat_{LeaseTable::kMaxSeats - 1};
  int64_t end_ns_ = -1;  // what the process last wrote to its seat
  double num_in_use_ = num_cores_;  // by the latest op
  int64_t accounted_ns_ = now_ns();
  double core_ns_ = 0;
};

}  // namespace kvbaton
