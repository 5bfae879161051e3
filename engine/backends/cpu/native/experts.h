// What lies around the products of experts: choosing them for each token, and summing their results.
//
// A token's choice depends on its own logits alone, and its results are summed in the order that it chose them. So the
// other tokens of a batch decide only which rows share a tile.

constexpr float kNever = -std::numeric_limits<float>::infinity();

// Turns a token's logits into scores.
inline void score_experts(const Router& router, float* logits) {
  const int count = router.num_experts;
  const float peak = *std::max_element(logits, logits + count);
  for (int first = 0; first < count; first += kLanes) {
    const Floats part = load_first(logits + first, count - first);
    const Floats scores = router.sigmoid ? 1.0f / inverse_sigmoid(part) : power_of_2((part - peak) * kLog2E);
    store_first(logits + first, scores, count - first);
  }
  if (router.sigmoid) return;
  float total = 0;
  for (int expert = 0; expert < count; ++expert) total += logits[expert];
  for (int expert = 0; expert < count; ++expert) logits[expert] /= total;
}

// Returns the first of the best, and takes it out of the running.
inline int take_best(float* merits, int count) {
  float* best = std::max_element(merits, merits + count);
  *best = kNever;
  return int(best - merits);
}

// Takes the experts of all but the best groups out of the running.
inline void keep_best_groups(const Router& router, float* merits, float* group_merits) {
  const int size = router.num_experts / router.num_groups;
  for (int group = 0; group < router.num_groups; ++group) {
    float best = kNever, second = kNever;
    for (int expert = group * size; expert < (group + 1) * size; ++expert) {
      second = std::max(second, std::min(best, merits[expert]));
      best = std::max(best, merits[expert]);
    }
    group_merits[group] = best + second;
  }
  for (int count = 0; count < router.num_chosen_groups; ++count) take_best(group_merits, router.num_groups);
  for (int group = 0; group < router.num_groups; ++group)
    if (group_merits[group] != kNever) std::fill_n(merits + group * size, size, kNever);
}

// `merits` has room for the experts, and then for the groups.
inline void choose_experts(const Op& op, float* scores, float* merits, Routing::Choice* choices) {
  const Router& router = op.router;
  score_experts(router, scores);
  for (int expert = 0; expert < router.num_experts; ++expert)
    merits[expert] = scores[expert] + (op.bias ? op.bias[expert] : 0);
  if (router.num_chosen_groups < router.num_groups) keep_best_groups(router, merits, merits + router.num_experts);
  float total = 1e-20f;
  for (int place = 0; place < router.num_chosen; ++place) {
    choices[place].expert = take_best(merits, router.num_experts);
    total += scores[choices[place].expert];
  }
  const float scale = router.normalizes ? router.scale / total : router.scale;
  for (Routing::Choice* choice = choices; choice < choices + router.num_chosen; ++choice)
    choice->weight = scores[choice->expert] * scale * (op.expert_scales ? op.expert_scales[choice->expert] : 1);
}

// op.out has each token's logits, which it overwrites.
inline void route(Engine& engine, const Op& op, int num_rows) {
  Routing& routing = engine.routing;
  const size_t num_chosen = op.router.num_chosen, num_merits = op.router.num_experts + op.router.num_groups;
  routing.choices.resize(num_rows * num_chosen);
  routing.merits.resize(num_rows * num_merits);
  engine.for_rows(num_rows, [&](int row) {
    float* logits = op.out + size_t(row) * op.out_width;
    choose_experts(op, logits, &routing.merits[row * num_merits], &routing.choices[row * num_chosen]);
  });
  const auto expert_of = [&](int choice) { return routing.choices[choice].expert; };
  routing.by_expert.sort(int(routing.choices.size()), expert_of, [&](int choice, int place) {
    routing.choices[choice].row = place;
    return int(choice / num_chosen);
  });
}

inline void mix(Engine& engine, const Op& op, int num_rows) {
  const int width = op.out_width, num_chosen = op.router.num_chosen;
  engine.for_rows(num_rows, [&](int row) {
    const Routing::Choice* choices = &engine.routing.choices[size_t(row) * num_chosen];
    for (int column = 0; column < width; column += kLanes) {
      Floats sum{};
      for (int place = 0; place < num_chosen; ++place) {
        const float* result = op.x + size_t(choices[place].row) * width;
        sum = fma(splat(choices[place].weight), load_first(result + column, width - column), sum);
      }
      store_first(op.out + size_t(row) * width + column, sum, width - column);
    }
  });
}
