// The layout of quantized weights, whose meaning backends/coded.py gives, and the product of those that are FP8.
//
// A panel is its groups in turn. Each has a word for every column, with the scale and the zero point, and then its
// codes, by *quads* of four inputs:
//
//   8 bits   [quad][half of the panel][lane][4]
//   4 bits   [quad][lane][4], with the panel's first half in the low bits of each byte and its second in the high

constexpr int kGroupBytes = kPanel * sizeof(uint32_t);
constexpr int kChunkQuads = kChunk / 4;

// The factors of one group, for half of a panel.
struct Factors {
  Floats scales, zeros;
};

// Each byte's E2M1 code as twice its number, plus 12.
KVBATON_INLINE Words fp4_levels(Words codes) {
#ifdef KVBATON_AVX
  constexpr uint32_t kLevels[4] = {0x0f0e0d0c, 0x18141210, 0x090a0b0c, 0x00040608};
  Words table, levels;
  KVBATON_UNROLL for (int lane = 0; lane < kLanes; ++lane) table[lane] = kLevels[lane % 4];
  asm("vpshufb %2, %1, %0" : "=v"(levels) : "v"(table), "v"(codes));
  return levels;
#else
  typedef int8_t Bytes __attribute__((vector_size(sizeof(Words))));
  const Bytes low = Bytes(codes) & 7;
  const Bytes size = low + ((low - 4) & (low > 4)) + ((low == 7) & 2);
  return Words(Bytes(codes) > 7 ? 12 - size : 12 + size);
#endif
}

template <int Bits, bool Floating>
struct Codes {
  static constexpr bool kIsFp4 = Floating && Bits == 4, kIsFp8 = Floating && Bits == 8;
  static constexpr int kQuadBytes = kPanel * 4 * Bits / 8;

  static size_t panel_bytes(const Storage& storage) {
    return size_t(ceil_div(storage.depth, storage.group_size)) * kGroupBytes + size_t(storage.depth / 4) * kQuadBytes;
  }

  static KVBATON_INLINE Factors factors(const char* group, int half) {
    const Words words = load<Words>(group + half * sizeof(Words));
    if (kIsFp4) return {Floats(words) * 0.5f, splat(12)};
    return {Floats(words & ~0xffu), to_floats(words & 0xff) * (Bits == 4 ? 1.0f / 16 : 1.0f)};
  }

  // A level in each byte, or in FP8 a code.
  static KVBATON_INLINE Words quad(const char* codes, int half) {
    if (Bits == 8) return load<Words>(codes + half * sizeof(Words));
    const Words nibbles = load<Words>(codes) >> 4 * half & 0x0f0f0f0f;
    return kIsFp4 ? fp4_levels(nibbles) : nibbles;
  }

  // The levels of one of a quad's inputs.
  static KVBATON_INLINE Floats levels(Words quad, int input) {
    if (!kIsFp8) return to_floats(quad >> 8 * input & 0xff);
    // Subnormal codes become subnormal floats. Intel's cores are slow at those, but few weights are so small.
    return Floats(Words(Integers(quad << (24 - 8 * input)) >> 4) & 0x87f00000) * 0x1p120f;
  }

  static float weight(const Storage& storage, const char* panel, int column, int input) {
    const char* group = panel + input / storage.group_size * (kGroupBytes + size_t(storage.group_size / 4) * kQuadBytes);
    const char* codes = group + kGroupBytes + input % storage.group_size / 4 * kQuadBytes;
    const Factors own = factors(group, column / kLanes);
    return ((levels(quad(codes, column / kLanes), input % 4) - own.zeros) * own.scales)[column % kLanes];
  }
};

// Each panel is widened to bfloat16 in the thread's cache, and multiplied from there.
struct Fp8Product : Bf16Product {
  using Layout = Codes<8, true>;

  size_t panel_bytes() const { return Layout::panel_bytes(storage); }
  size_t work_bytes() const { return Bf16Product::panel_bytes(); }

  const char* open(const char* panel, char* work) const {
    const int depth = storage.depth, group_size = storage.group_size;
    char* pairs = work;
    for (int first = 0; first < depth; first += group_size) {
      const Floats scales[2] = {Layout::factors(panel, 0).scales, Layout::factors(panel, 1).scales};
      panel += kGroupBytes;
      for (int input = first; input < std::min(depth, first + group_size); input += 4) {
        for (int line = 0; line < Layout::kQuadBytes; line += 64) prefetch(uintptr_t(panel) + kStreamAhead + line);
        KVBATON_UNROLL for (int half = 0; half < 2; ++half) {
          const Words quad = Layout::quad(panel, half);
          const auto rounded = [&](int index) { return Words(Layout::levels(quad, index) * scales[half]) + 0x8000; };
          store(pairs + half * sizeof(Words), rounded(0) >> 16 | (rounded(1) & 0xffff0000));
          store(pairs + half * sizeof(Words) + kPairBytes, rounded(2) >> 16 | (rounded(3) & 0xffff0000));
        }
        panel += Layout::kQuadBytes;
        pairs += 2 * kPairBytes;
      }
    }
    return work;
  }

  void multiply(const char* tile, const char* panel, Turn turn, float* sums) const {
    with_rows<Multiply>(turn.num_rows, reinterpret_cast<const Operand*>(tile), reinterpret_cast<const Bf16*>(panel),
                        storage.depth, uintptr_t(panel), 0, sums);
  }

  float weight(const char* panel, int column, int input) const { return Layout::weight(storage, panel, column, input); }
};
