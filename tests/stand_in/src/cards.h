// The machine's four cards, and how much of each is taken. All processes of a test run share this in a file,
// which the device and the NVML library both read.
#pragma once
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <sstream>
#include <string>
#include <vector>

namespace cards {

constexpr int COUNT = 4;
constexpr long BYTES = 8L << 30;
constexpr const char* NAME = "Stand-in GPU";

inline std::string uuid(int card) {
  return "GPU-" + std::string(8, 'a' + card) + "-0000-0000-0000-000000000000";
}

// The cards that CUDA_VISIBLE_DEVICES names by index or by the start of a UUID, up to its first bad entry.
inline std::vector<int> visible() {
  const char* mask = getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream entries(mask ? mask : "0,1,2,3");
  std::vector<int> found;
  for (std::string entry; std::getline(entries, entry, ',');) {
    int card = 0;
    while (card < COUNT && entry != std::to_string(card) && !(entry.size() > 4 && uuid(card).starts_with(entry)))
      ++card;
    if (card == COUNT) break;
    found.push_back(card);
  }
  return found;
}

struct Process {
  std::atomic<pid_t> pid;
  std::atomic<long> bytes[COUNT];
  bool is_alive() const { return pid && kill(pid, 0) == 0; }
};
constexpr int MOST_PROCESSES = 128;

inline Process* processes() {
  static auto* table = [] {
    int file = open(getenv("STAND_IN_CARDS"), O_RDWR | O_CLOEXEC);
    size_t size = MOST_PROCESSES * sizeof(Process);
    if (file < 0 || ftruncate(file, size)) abort();
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return static_cast<Process*>(memory);
  }();
  return table;
}

// This process's row, which it takes over from one that has ended.
inline Process& own() {
  static Process* row = [] {
    for (Process* each = processes(); each < processes() + MOST_PROCESSES; ++each) {
      pid_t last = each->pid;
      if (!each->is_alive() && each->pid.compare_exchange_strong(last, getpid())) {
        for (auto& bytes : each->bytes) bytes = 0;
        return each;
      }
    }
    abort();
  }();
  return *row;
}

inline long used(int card) {
  long total = 0;
  for (Process* each = processes(); each < processes() + MOST_PROCESSES; ++each)
    if (each->bytes[card] && each->is_alive()) total += each->bytes[card];
  return total;
}

}  // namespace cards
