// Runs a grid one block at a time, and each warp as far ahead of the others as its barriers allow.
// Built without sanitizers, which cannot follow a jump between stacks.
#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <string>
#include <vector>

constexpr size_t kMaxSharedBytes = 48 << 10;

dim3 threadIdx, blockIdx, gridDim;
alignas(16) float kgfast_shared_memory[kMaxSharedBytes / sizeof(float)];

namespace {

constexpr unsigned kWarpSize = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 256 << 10;

enum class WaitReason { kNotStarted, kExited, kSyncWarp, kVote, kShuffle, kSyncBlock, kBlockVote };

struct Fiber {
  void* registers[5];
  char* stack;
  WaitReason wait_reason;
  int distance;
  float value;  // the operand of a vote or shuffle while the fiber is suspended, and then the result
} fibers[kMaxThreads];

void* scheduler_registers[5];
void (*kernel_body)(void*);
void* kernel_state;

// swapcontext would make a system call each time, and be some thirty times slower.
[[gnu::noipa, noreturn]] void jump_to_fiber(void** target_registers) { __builtin_longjmp(target_registers, 1); }

[[gnu::noipa]] void switch_fiber(void** saved_registers, void** target_registers) {
  if (!__builtin_setjmp(saved_registers)) jump_to_fiber(target_registers);
}

float suspend_fiber(WaitReason wait_reason, float value = 0, int distance = 0) {
  Fiber& self = fibers[threadIdx.x];
  self.wait_reason = wait_reason;
  self.value = value;
  self.distance = distance;
  switch_fiber(self.registers, scheduler_registers);
  return self.value;
}

void run_fiber() {
  for (;;) {
    suspend_fiber(WaitReason::kExited);
    kernel_body(kernel_state);
  }
}

[[gnu::noipa]] void start_fiber(unsigned thread) {
  char*& stack = fibers[thread].stack;
  if (!stack)
    stack = static_cast<char*>(mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  __asan_unpoison_memory_region(stack, kStackBytes);  // of frames that a failed launch abandoned
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, kStackBytes};
  makecontext(&context, run_fiber, 0);
  threadIdx.x = thread;
  if (!__builtin_setjmp(scheduler_registers)) setcontext(&context);
}

std::vector<unsigned> get_schedule_order(unsigned count) {
  static std::mt19937 generator(0);
  const std::string order = getenv("SIMT_ORDER") ? getenv("SIMT_ORDER") : "forward";
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == "reverse") std::reverse(indices.begin(), indices.end());
  if (order == "random") std::shuffle(indices.begin(), indices.end(), generator);
  return indices;
}

bool have_converged(const Fiber* first, unsigned count) {
  return std::all_of(first, first + count, [&](const Fiber& fiber) {
    return fiber.wait_reason == first->wait_reason && fiber.distance == first->distance;
  });
}

void broadcast_vote(Fiber* first, unsigned count) {
  const bool any = std::any_of(first, first + count, [](const Fiber& fiber) { return fiber.value != 0; });
  std::for_each(first, first + count, [&](Fiber& fiber) { fiber.value = any; });
}

// Runs `warp` until it exits or reaches a block barrier.
cudaError_t run_warp(unsigned warp, const std::vector<unsigned>& lane_order) {
  Fiber* lanes = fibers + warp * kWarpSize;
  for (;;) {
    for (unsigned lane : lane_order) {
      threadIdx.x = warp * kWarpSize + lane;
      switch_fiber(scheduler_registers, lanes[lane].registers);
    }
    if (!have_converged(lanes, kWarpSize)) return "the lanes of a warp diverged at a shuffle, vote or barrier";
    if (lanes->wait_reason == WaitReason::kExited || lanes->wait_reason >= WaitReason::kSyncBlock) return cudaSuccess;
    if (lanes->wait_reason == WaitReason::kVote) broadcast_vote(lanes, kWarpSize);
    if (lanes->wait_reason != WaitReason::kShuffle) continue;
    for (unsigned lane = 0; lane < kWarpSize; ++lane)
      if (const unsigned other = lane ^ lanes->distance; lane < other) std::swap(lanes[lane].value, lanes[other].value);
  }
}

cudaError_t run_block(unsigned threads) {
  const std::vector<unsigned> lane_order = get_schedule_order(kWarpSize);
  do {
    for (unsigned warp : get_schedule_order(threads / kWarpSize))
      if (const cudaError_t error = run_warp(warp, lane_order)) return error;
    if (!have_converged(fibers, threads)) return "the warps of a block diverged at a barrier";
    broadcast_vote(fibers, threads);
  } while (fibers->wait_reason != WaitReason::kExited);
  return cudaSuccess;
}

void require_all_lanes(unsigned mask) {
  if (mask != 0xFFFFFFFFu) abort();  // partial masks are not emulated
}

}  // namespace

void __syncwarp() { suspend_fiber(WaitReason::kSyncWarp); }
void __syncthreads() { suspend_fiber(WaitReason::kSyncBlock); }
int __syncthreads_or(int predicate) { return suspend_fiber(WaitReason::kBlockVote, predicate != 0) != 0; }

int __any_sync(unsigned mask, int predicate) {
  require_all_lanes(mask);
  return suspend_fiber(WaitReason::kVote, predicate != 0) != 0;
}

float __shfl_xor_sync(unsigned mask, float x, int distance) {
  require_all_lanes(mask);
  return suspend_fiber(WaitReason::kShuffle, x, distance % kWarpSize);
}

cudaError_t run_simt_grid(dim3 grid, dim3 block, size_t shared_bytes, void (*body)(void*), void* state) {
  if (!grid.x || !block.x || block.x % kWarpSize || block.x > kMaxThreads || shared_bytes > kMaxSharedBytes)
    return "invalid configuration argument";
  for (unsigned thread = 0; thread < block.x; ++thread)
    if (fibers[thread].wait_reason != WaitReason::kExited) start_fiber(thread);
  __asan_poison_memory_region(kgfast_shared_memory, kMaxSharedBytes);
  __asan_unpoison_memory_region(kgfast_shared_memory, shared_bytes);
  kernel_body = body;
  kernel_state = state;
  gridDim = grid;
  for (unsigned block_index : get_schedule_order(grid.x)) {
    blockIdx.x = block_index;
    memset(kgfast_shared_memory, 0xFF, shared_bytes);  // NaN
    if (const cudaError_t error = run_block(block.x)) return error;
  }
  return cudaSuccess;
}
