// The layout of quantized weights, whose meaning backends/coded.py gives, and the product of those that are floats.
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

template <int Bits, bool Floating>
struct Codes {
  static constexpr int kQuadBytes = kPanel * 4 * Bits / 8;

  static size_t panel_bytes(const Storage& storage) {
    return size_t(ceil_div(storage.depth, storage.group_size)) * kGroupBytes + size_t(storage.depth / 4) * kQuadBytes;
  }

  static KVBATON_INLINE Factors factors(const char* group, int half) {
    const Words words = load<Words>(group + half * sizeof(Words));
    return {Floats(words & ~0xffu), to_floats(words & 0xff) * (Bits == 4 ? 1.0f / 16 : 1.0f)};
  }

  // A code in each byte.
  static KVBATON_INLINE Words quad(const char* codes, int half) {
    if (Bits == 8) return load<Words>(codes + half * sizeof(Words));
    return load<Words>(codes) >> 4 * half & 0x0f0f0f0f;
  }

  // The levels of one of a quad's inputs.
  static KVBATON_INLINE Floats levels(Words quad, int input) {
    const Words code = quad >> 8 * input;
    return Floating ? widen_float<Bits>(code) : to_floats(code & 0xff);
  }

  static float weight(const Storage& storage, const char* panel, int column, int input) {
    const char* group = panel + input / storage.group_size * (kGroupBytes + size_t(storage.group_size / 4) * kQuadBytes);
    const char* codes = group + kGroupBytes + input % storage.group_size / 4 * kQuadBytes;
    const Factors own = factors(group, column / kLanes);
    return ((levels(quad(codes, column / kLanes), input % 4) - own.zeros) * own.scales)[column % kLanes];
  }
};

// Each panel is widened to bfloat16 in the thread's cache, and multiplied from there.
template <int Bits>
struct FloatProduct : Bf16Product {
  using Layout = Codes<Bits, true>;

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
