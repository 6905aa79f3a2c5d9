/* The search of autofuse.py, which sets this text after a tiling function's own. */

enum { SINGLE = STATE, UNITS, MOST_UNKNOWNS = 16, ALL = UNITS + MOST_UNKNOWNS };

static const struct {
    int unknowns, dealt; /* a bit for each unknown whose tiles go to the cores */
    int64_t (*bounds)(int64_t *, int64_t *), (*fits)(int64_t *), (*settle)(int64_t *);
} tilings[] = {CASES};

static void keep(int number, int64_t *x, best_t *best)
{
    const int64_t cost = bands[number].price(x);
    if (best->cost[number] >= 0 && best->cost[number] <= cost) return;
    best->cost[number] = cost;
    for (int i = 0; i < STATE; i++) best->state[number][i] = x[i];
}

static void solve(int number, int64_t *x, best_t *best)
{
    const int count = tilings[number].unknowns;
    int64_t most[MOST_UNKNOWNS], largest[MOST_UNKNOWNS], *units = x + UNITS;
    const int64_t cores = tilings[number].bounds(x, most);
    if (!cores) return;

    /* The least tiles must fit. Autofuse would give up where this takes one copy of each buffer. */
    for (int i = 0; i < count; i++) units[i] = 1;
    x[SINGLE] = 0;
    if (!tilings[number].fits(x) && (x[SINGLE] = 1, !tilings[number].fits(x))) return;

    /* Each tile in turn becomes the largest that fits, by bisection. */
    for (int i = 0; i < count; i++) {
        int64_t low = 1, high = most[i];
        units[i] = high;
        if (tilings[number].fits(x)) low = high;
        else high--;
        while (low < high) {
            units[i] = high - (high - low) / 2;
            if (tilings[number].fits(x)) low = units[i];
            else high = units[i] - 1;
        }
        largest[i] = units[i] = low;
    }
    const int64_t first = tilings[number].settle(x);
    keep(number, x, best);

    /* Tile size is traded for cores: a few counts of jobs are tried against the model. */
    for (int fifths = 2; fifths <= 5; fifths++) {
        const int64_t wanted = fifths < 5 ? cores * fifths / 5 : (first + cores - 1) / cores * cores;
        int64_t jobs = first;
        if (wanted <= first) continue;
        for (int i = count - 1; i >= 0; i--) {
            units[i] = largest[i];
            if (!(tilings[number].dealt >> i & 1)) continue;
            for (int j = 0; j < i; j++) units[j] = largest[j];
            const int64_t trips = ((most[i] + units[i] - 1) / units[i]) * wanted / jobs;
            if (trips && (most[i] + trips - 1) / trips < units[i]) units[i] = (most[i] + trips - 1) / trips;
            jobs = tilings[number].settle(x);
        }
        if (tilings[number].fits(x)) keep(number, x, best);
    }
}

static int64_t greedy(const int64_t *inputs, result_t *out)
{
    static result_t none;
    int64_t x[ALL] = {0}, totals[KEYS];
    best_t best;
    *out = none;
    for (int i = 0; i < INPUTS; i++) x[i] = inputs[i];
    for (int number = 0; number < BANDS; number++) {
        best.cost[number] = -1;
        solve(number, x, &best);
    }
    const int key = cheapest(&best, totals);
    if (key < 0) return -1;
    answer(key, x, &best, out);
    return totals[key];
}

result_t result; /* visible, so that no work is optimised away */

int64_t greedy_cost(const int64_t *inputs) { return greedy(inputs, &result); }

void run_greedy(const int64_t *inputs, int calls)
{
    for (int n = 0; n < calls; n++) greedy(inputs + n * INPUTS, &result);
}

void run_ours(const int64_t *inputs, int calls)
{
    for (int n = 0; n < calls; n++) OURS(inputs + n * INPUTS, &result);
}
