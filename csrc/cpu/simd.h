// Vectors of KGFAST_LANES floats. This directory is compiled once per instruction set, each time into its own
// namespace. Do not use std:: templates in it: the linker would share one instruction set's copy with all the others.
#pragma once

#ifdef __AVX2__
// GCC 12 warns about its own _mm512_undefined_*().
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "core/softmax_state.h"

#if defined(__AVX512F__) && KGFAST_LANES == 16
#define KGFAST_AVX512
#elif defined(__AVX2__) && KGFAST_LANES == 8
#define KGFAST_AVX2
#endif

#define KGFAST_INLINE static inline __attribute__((always_inline))
#define KGFAST_ALWAYS_INLINE __attribute__((always_inline))

namespace kgfast::KGFAST_ISA {

constexpr int kLanes = KGFAST_LANES;
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t IntVec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t UintVec __attribute__((vector_size(4 * kLanes)));
typedef uint16_t HalfVec __attribute__((vector_size(2 * kLanes)));

// Subtracting zero, unlike adding it, is exact for every input, so it compiles to a plain broadcast.
KGFAST_INLINE Vec splat(float x) { return x - Vec{}; }

template <class Vector>
KGFAST_INLINE Vector load_raw(const void* source) {
  Vector v;
  __builtin_memcpy(&v, source, sizeof v);
  return v;
}

KGFAST_INLINE IntVec get_lane_indices() {
  static constexpr int32_t kIndices[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_raw<IntVec>(kIndices);
}

KGFAST_INLINE UintVec zero_extend(HalfVec v) {
#if defined(KGFAST_AVX512)
  return (UintVec)_mm512_cvtepu16_epi32((__m256i)v);
#elif defined(KGFAST_AVX2)
  return (UintVec)_mm256_cvtepu16_epi32((__m128i)v);
#else
  return __builtin_convertvector(v, UintVec);
#endif
}

KGFAST_INLINE Vec decode_float(HalfVec v, BFloat16) {
#if defined(KGFAST_AVX2)
  // The load does the broadcast, which leaves one instruction where widening and shifting take two.
  const UintVec to_upper_halves = (UintVec)get_lane_indices() * 0x02020000u + 0x01008080u;
  return (Vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)v), (__m256i)to_upper_halves);
#else
  return (Vec)(zero_extend(v) << 16);
#endif
}

KGFAST_INLINE HalfVec encode_bits(Vec v, BFloat16) {
  const UintVec bits = (UintVec)v;
  const UintVec nearest_even = v != v ? UintVec{} + 0x7FC00000u : bits + 0x7FFFu + ((bits >> 16) & 1u);
#if defined(KGFAST_AVX2)
  const __m256i upper_halves = _mm256_set1_epi64x(0x0F0E0B0A07060302);
  return (HalfVec)_mm256_castsi256_si128(
      _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)nearest_even, upper_halves), 0b1000));
#else
  return __builtin_convertvector(nearest_even >> 16, HalfVec);
#endif
}

KGFAST_INLINE Vec decode_float(HalfVec v, Float16) {
#if defined(KGFAST_AVX512)
  return (Vec)_mm512_cvtph_ps((__m256i)v);
#elif defined(KGFAST_AVX2)
  return (Vec)_mm256_cvtph_ps((__m128i)v);
#else
  // Compute the subnormal, normal and infinite or NaN cases, and select by exponent. 112 is the difference of the
  // biases.
  const UintVec bits = zero_extend(v);
  const UintVec magnitude = bits & 0x7FFFu;
  const UintVec subnormal = (UintVec)(__builtin_convertvector((IntVec)magnitude, Vec) * 0x1p-24f);
  const UintVec normal = (magnitude << 13) + (112u << 23);
  const UintVec special = (magnitude << 13) | 0x7F800000u;
  return (Vec)((magnitude < 0x400u ? subnormal : magnitude < 0x7C00u ? normal : special) | ((bits & 0x8000u) << 16));
#endif
}

KGFAST_INLINE HalfVec encode_bits(Vec v, Float16) {
#if defined(KGFAST_AVX512)
  return (HalfVec)_mm512_cvtps_ph((__m512)v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(KGFAST_AVX2)
  return (HalfVec)_mm256_cvtps_ph((__m256)v, _MM_FROUND_TO_NEAREST_INT);
#else
  const UintVec magnitude = (UintVec)v & 0x7FFFFFFFu;
  // Floats near 0.5 are 2^-24 apart, as float16's subnormals are, so the addition does the rounding.
  const UintVec subnormal = (UintVec)((Vec)magnitude + 0.5f) - (UintVec)splat(0.5f);
  const UintVec normal = (magnitude - (112u << 23) + 0xFFFu + ((magnitude >> 13) & 1u)) >> 13;
  const UintVec special = v != v ? UintVec{} + 0x7E00u : UintVec{} + 0x7C00u;
  const UintVec encoded = magnitude < (113u << 23) ? subnormal : magnitude < (143u << 23) ? normal : special;
  return __builtin_convertvector(encoded | (((UintVec)v >> 16) & 0x8000u), HalfVec);
#endif
}

// Loads and stores take AllLanes or a number of lanes. Lanes that are not loaded are zero.
struct AllLanes {};

KGFAST_INLINE Vec load_vector(const float* source, AllLanes = {}) { return load_raw<Vec>(source); }

template <class Half>
KGFAST_INLINE Vec load_vector(const Half* source, AllLanes = {}) {
  return decode_float(load_raw<HalfVec>(source), Half{});
}

KGFAST_INLINE Vec load_vector(const float* source, int lanes) {
#if defined(KGFAST_AVX512)
  return (Vec)_mm512_maskz_loadu_ps(static_cast<__mmask16>((1u << lanes) - 1), source);
#elif defined(KGFAST_AVX2)
  return (Vec)_mm256_maskload_ps(source, (__m256i)(get_lane_indices() < lanes));
#else
  Vec v = {};
  for (int lane = 0; lane < kLanes; ++lane) v[lane] = lane < lanes ? source[lane] : 0.0f;
  return v;
#endif
}

template <class Half>
KGFAST_INLINE Vec load_vector(const Half* source, int lanes) {
#if defined(KGFAST_AVX512)
  const HalfVec v = (HalfVec)_mm256_maskz_loadu_epi16(static_cast<__mmask16>((1u << lanes) - 1), source);
#else
  HalfVec v = {};
  for (int lane = 0; lane < kLanes; ++lane) v[lane] = lane < lanes ? source[lane].bits : 0;
#endif
  return decode_float(v, Half{});
}

KGFAST_INLINE IntVec load_vector(const int32_t* source, AllLanes = {}) { return load_raw<IntVec>(source); }

KGFAST_INLINE IntVec load_vector(const int32_t* source, int lanes) {
#if defined(KGFAST_AVX512)
  return (IntVec)_mm512_maskz_loadu_epi32(static_cast<__mmask16>((1u << lanes) - 1), source);
#elif defined(KGFAST_AVX2)
  return (IntVec)_mm256_maskload_epi32(source, (__m256i)(get_lane_indices() < lanes));
#else
  IntVec v = {};
  for (int lane = 0; lane < kLanes; ++lane) v[lane] = lane < lanes ? source[lane] : 0;
  return v;
#endif
}

KGFAST_INLINE void store_vector(int32_t* destination, IntVec v, AllLanes = {}) {
  __builtin_memcpy(destination, &v, sizeof v);
}

KGFAST_INLINE void store_vector(float* destination, Vec v, AllLanes = {}) {
  __builtin_memcpy(destination, &v, sizeof v);
}

template <class Half>
KGFAST_INLINE void store_vector(Half* destination, Vec v, AllLanes = {}) {
  const HalfVec encoded = encode_bits(v, Half{});
  __builtin_memcpy(destination, &encoded, sizeof encoded);
}

template <class T, class Vector>
KGFAST_INLINE void store_vector(T* destination, Vector v, int lanes) {
#if defined(KGFAST_AVX512)
  const auto mask = static_cast<__mmask16>((1u << lanes) - 1);
  if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_epi32(destination, mask, (__m512i)v);
  } else {
    _mm256_mask_storeu_epi16(destination, mask, (__m256i)encode_bits(v, T{}));
  }
#else
  T buffer[kLanes];
  store_vector(buffer, v);
  for (int lane = 0; lane < kLanes; ++lane)
    if (lane < lanes) destination[lane] = buffer[lane];
#endif
}

// A non-temporal store, if the instruction set has one. `destination` must be aligned like a Vec. The thread must call
// finish_streaming before another thread reads it.
KGFAST_INLINE void stream_vector(float* destination, Vec v) {
#if defined(KGFAST_AVX512)
  _mm512_stream_ps(destination, (__m512)v);
#elif defined(KGFAST_AVX2)
  _mm256_stream_ps(destination, (__m256)v);
#else
  store_vector(destination, v);
#endif
}

KGFAST_INLINE void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

KGFAST_INLINE Vec keep_first_lanes(Vec v, int lanes, float fill) {
  return get_lane_indices() < lanes ? v : splat(fill);
}

// The element-wise maximum. It ignores a NaN in `b`.
KGFAST_INLINE Vec maximum(Vec a, Vec b) { return b > a ? b : a; }

template <int kDistance>
KGFAST_INLINE Vec shuffle_xor(Vec v) {
#ifdef __clang__
  Vec swapped;
  for (int lane = 0; lane < kLanes; ++lane) swapped[lane] = v[lane ^ kDistance];
  return swapped;
#else
  return __builtin_shuffle(v, get_lane_indices() ^ kDistance);
#endif
}

// A butterfly all-reduce over the lanes whose indices are equal modulo `lane_stride`.
template <int kDistance = kLanes / 2, class Combine>
KGFAST_INLINE Vec reduce_lanes(Vec v, int lane_stride, Combine combine) {
  if constexpr (kDistance > 0) {
    if (kDistance >= lane_stride)
      return reduce_lanes<kDistance / 2>(combine(v, shuffle_xor<kDistance>(v)), lane_stride, combine);
  }
  return v;
}

KGFAST_INLINE Vec reduce_sum(Vec v, int lane_stride = 1) {
  return reduce_lanes(v, lane_stride, [](Vec a, Vec b) { return a + b; });
}

KGFAST_INLINE Vec reduce_max(Vec v, int lane_stride = 1) {
  return reduce_lanes(v, lane_stride, [](Vec a, Vec b) { return maximum(a, b); });
}

// Returns a vector whose lanes k, k + kCount, k + 2 * kCount, ... add up to the sum of the lanes of vectors[k].
template <int kCount>
KGFAST_INLINE Vec sum_interleaved(const Vec* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    constexpr int kHalf = kCount / 2;
    const Vec low = sum_interleaved<kHalf>(vectors);
    const Vec high = sum_interleaved<kHalf>(vectors + kHalf);
    const auto is_high = (get_lane_indices() & kHalf) != 0;
    return (is_high ? high : low) + shuffle_xor<kHalf>(is_high ? low : high);
  }
}

// exp(x) for x <= 0, to about two units in the last place. NaN stays NaN. Below `cutoff` the result is exactly zero.
KGFAST_INLINE Vec exp_nonpositive(Vec x, float cutoff = -87.0f) {
  // exp(x) = 2^power * exp(r), with power = round(x / ln 2). exp(r) is a Taylor series.
  constexpr float kRoundingBias = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Vec rounded = x * 1.44269504f + kRoundingBias;
  const Vec power = rounded - kRoundingBias;
  const Vec r = (x - power * 0x1.62ep-1f) - power * 3.19461849e-5f;  // ln 2 in two parts; the first product is exact
  Vec series = r * (1.0f / 720) + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  return x < cutoff ? Vec{} : series * (Vec)(((UintVec)rounded + 127u) << 23);
}

}  // namespace kgfast::KGFAST_ISA
