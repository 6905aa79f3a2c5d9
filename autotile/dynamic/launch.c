/* The search that runs at launch. It works on one array of integers: the sizes, the cores and the bytes of UB, then a
   seed, then the tiles that follow from it. */

typedef struct {
    int64_t cost[BANDS]; /* -1 until a seed fits */
    int64_t state[BANDS][STATE];
} best_t;

static void follow(const uint32_t *seed, int64_t *x, best_t *best)
{
    const uint32_t number = seed[0];
    const band_t *band = &bands[number];
    int i, round;
    for (i = 0; i < band->fields; i++) x[INPUTS + i] = seed[1 + i];
    for (round = 0; round < ROUNDS; round++) {
        if (band->propose(x)) {
            const int64_t cost = band->price(x);
            if (best->cost[number] < 0 || cost < best->cost[number]) {
                best->cost[number] = cost;
                for (i = 0; i < STATE; i++) best->state[number][i] = x[i];
            }
            return;
        }
        if (!band->squeeze(x)) return;
    }
}

/* Of the keys whose bands all fit, or -1. */
static int cheapest(const best_t *best)
{
    int key, place, found = -1;
    int64_t least = 0;
    for (key = 0; key < KEYS; key++) {
        int64_t total = 0;
        for (place = 1; place <= keys[key][0] && total >= 0; place++) {
            const int64_t cost = best->cost[keys[key][place]];
            total = cost < 0 ? -1 : total + cost < CAP ? total + cost : CAP;
        }
        if (total >= 0 && (found < 0 || total < least)) {
            found = key;
            least = total;
        }
    }
    return found;
}

static int search(int64_t *x, result_t *out)
{
    const cell_t *cell = cells;
    int64_t workspaces[KEYS];
    best_t best;
    int i, key;
    while (cell->axis >= 0) cell = &cells[x[cell->axis] <= cell->threshold ? cell->first : cell->last];
    for (i = 0; i < BANDS; i++) best.cost[i] = -1;
    for (i = cell->first; i < cell->last; i++) follow(seeds[picks[i]], x, &best);
    if ((key = cheapest(&best)) < 0) {
        for (i = 0; i < LAST_RESORTS; i++) follow(seeds[i], x, &best);
        if ((key = cheapest(&best)) < 0) return 0;
    }
    workspace(x, workspaces);
    out->key = key;
    out->workspace_bytes = workspaces[key];
    out->band_count = keys[key][0];
    for (i = 0; i < keys[key][0]; i++) {
        const int number = keys[key][1 + i];
        bands[number].describe(best.state[number], &out->bands[i]);
        if (out->bands[i].cores > out->block_dim) out->block_dim = out->bands[i].cores;
    }
    return 1;
}
