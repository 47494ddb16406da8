// The process that plays the GPU. It shares the "device memory" with Python, reads commands from
// its standard input, and dies with a report at the first fault.
//
// A block's threads are fibers. Each warp runs as far as its next barrier before another warp
// starts, which is the schedule that a missing barrier is least likely to survive.
#include <dlfcn.h>
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

struct dim3 {
  unsigned x, y, z;
};

extern "C" {
dim3 threadIdx, blockIdx, blockDim, gridDim;
}

namespace {

using Word = unsigned long long;

constexpr unsigned kMostThreads = 1024, kMostArguments = 256, kStackBytes = 256 << 10;

enum class State { ready, exchanging, at_barrier, done };

struct Fiber {
  void* resume[5];
  bool started;
  State state;
  unsigned mask;
  Word word;
} fibers[kMostThreads];

void* scheduler[5];
Word exchanged[32];
int votes;
void (*run_kernel)(void* const*);
void* arguments[kMostArguments];

[[noreturn]] void fail(const char* problem) {
  fprintf(stderr, "%s\n", problem);
  _exit(1);
}

void receive(void* into, size_t size) {
  if (size && fread(into, size, 1, stdin) != 1) _exit(0);
}

// swapcontext would make a system call at each switch.
__attribute__((noinline)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) void wait_in(State state) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  if (!__builtin_setjmp(self.resume)) jump(scheduler);
}

void fiber_main() {
  for (;;) {
    run_kernel(arguments);
    wait_in(State::done);
  }
}

__attribute__((noinline)) void resume(unsigned thread) {
  threadIdx.x = thread;
  Fiber& fiber = fibers[thread];
  if (__builtin_setjmp(scheduler)) return;
  if (fiber.started) jump(fiber.resume);
  fiber.started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(kStackBytes);
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

unsigned in_order(unsigned i, unsigned count, bool backwards) {
  return backwards ? count - 1 - i : i;
}

void run_warp(unsigned first, bool backwards) {
  const unsigned lanes = blockDim.x - first < 32 ? blockDim.x - first : 32;
  for (;;) {
    for (unsigned i = 0; i < lanes; ++i) {
      const unsigned thread = first + in_order(i, lanes, backwards);
      if (fibers[thread].state == State::ready) resume(thread);
    }
    unsigned arrived = 0, expected = 0;
    for (unsigned lane = 0; lane < 32; ++lane) {
      Fiber& fiber = fibers[first + lane];
      exchanged[lane] = ~Word(0);
      if (lane >= lanes || fiber.state != State::exchanging) continue;
      arrived |= 1u << lane;
      expected |= fiber.mask;
      exchanged[lane] = fiber.word;
      fiber.state = State::ready;
    }
    if (arrived != expected) fail("a shuffle's mask is not the set of lanes that reach it");
    if (!arrived) return;
  }
}

void run_block(bool backwards) {
  const unsigned warps = (blockDim.x + 31) / 32;
  for (;;) {
    for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].state = State::ready;
    for (unsigned i = 0; i < warps; ++i) run_warp(32 * in_order(i, warps, backwards), backwards);
    unsigned waiting = 0;
    votes = 0;
    for (unsigned thread = 0; thread < blockDim.x; ++thread) {
      waiting += fibers[thread].state == State::at_barrier;
      votes += fibers[thread].word != 0;
    }
    if (!waiting) return;
    if (waiting != blockDim.x) fail("only some of a block's threads reach a barrier");
  }
}

void launch() {
  struct {
    dim3 grid;
    unsigned threads, backwards, path_size, count;
  } header;
  static char path[4096];
  static unsigned sizes[kMostArguments];
  alignas(16) static char storage[4096 + 16 * kMostArguments];
  receive(&header, sizeof header);
  receive(path, header.path_size);
  receive(sizes, header.count * sizeof *sizes);
  for (unsigned i = 0, used = 0; i < header.count; used += (sizes[i++] + 15) / 16 * 16) {
    receive(arguments[i] = storage + used, sizes[i]);
  }

  void* library = dlopen(path, RTLD_NOW);
  if (!library) fail(dlerror());
  auto takes = reinterpret_cast<bool (*)(unsigned, unsigned*)>(dlsym(library, "emulator_takes"));
  if (!takes(header.count, sizes)) fail("the arguments' sizes are not those of the parameters");
  run_kernel = reinterpret_cast<void (*)(void* const*)>(dlsym(library, "emulator_run"));

  gridDim = header.grid;
  blockDim = {header.threads, 1, 1};
  const unsigned blocks = gridDim.x * gridDim.y * gridDim.z;
  for (unsigned i = 0; i < blocks; ++i) {
    const unsigned block = in_order(i, blocks, header.backwards);
    blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
    run_block((block + header.backwards) % 2);
  }
  if (write(STDOUT_FILENO, "!", 1) != 1) _exit(0);
}

}  // namespace

extern "C" const Word* emulator_exchange(unsigned mask, Word word) {
  fibers[threadIdx.x].mask = mask;
  fibers[threadIdx.x].word = word;
  wait_in(State::exchanging);
  return exchanged;
}

extern "C" int emulator_barrier(bool vote) {
  fibers[threadIdx.x].word = vote;
  wait_in(State::at_barrier);
  return votes;
}

// Its arguments are the memory's file descriptor, address and size.
int main(int, char** argv) {
  void* const base = reinterpret_cast<void*>(atoll(argv[2]));
  if (mmap(base, atoll(argv[3]), PROT_READ | PROT_WRITE, MAP_SHARED, atoi(argv[1]), 0) != base) {
    fail("the device memory cannot be mapped at its address");
  }
  for (char command;;) {
    receive(&command, 1);
    if (command == 'L') {
      launch();
      continue;
    }
    struct {
      void* start;
      size_t size;
    } range;
    receive(&range, sizeof range);
    if (command == 'A') __asan_unpoison_memory_region(range.start, range.size);
    if (command == 'F') __asan_poison_memory_region(range.start, range.size);
  }
}
