/* The search that runs at launch. It works on one array of integers: the sizes, the cores and the bytes of UB, then a
   seed, then the tiles that follow from it. */

typedef struct {
    int64_t cost[BANDS]; /* -1 until a seed fits */
    int32_t seed[BANDS][FIELDS];
    int64_t state[BANDS][STATE];
} best_t;

/* Many seeds lead to the same tiles, which need no second price. */
static int is_best(int number, const int64_t *x, const best_t *best)
{
    int i = INPUTS + bands[number].fields;
    if (best->cost[number] < 0) return 0;
    while (i < bands[number].state && x[i] == best->state[number][i]) i++;
    return i == bands[number].state;
}

static void follow(const int32_t *row, int64_t *x, best_t *best)
{
    const int32_t number = row[0];
    const band_t *band = &bands[number];
    int32_t seed[FIELDS];
    int i, round;
    for (i = 0; i < band->fields; i++)
        x[INPUTS + i] = seed[i] = row[1 + i] == KEEP ? best->seed[number][i] : row[1 + i];
    for (round = 0; round < ROUNDS; round++) {
        if (band->propose(x)) {
            const int64_t cost = is_best(number, x, best) ? best->cost[number] : band->price(x);
            if (best->cost[number] < 0 || cost < best->cost[number]) {
                best->cost[number] = cost;
                for (i = 0; i < band->fields; i++) best->seed[number][i] = seed[i];
                for (i = 0; i < STATE; i++) best->state[number][i] = x[i];
            }
            return;
        }
        if (!band->squeeze(x)) return;
    }
}

/* Returns the cheapest key. A total is -1 unless all the key's bands fit, and the result is -1 if none do. */
static int cheapest(const best_t *best, int64_t *totals)
{
    int key, place, found = -1;
    for (key = 0; key < KEYS; key++) {
        int64_t total = 0;
        for (place = 1; place <= keys[key][0] && total >= 0; place++) {
            const int64_t cost = best->cost[keys[key][place]];
            total = cost < 0 ? -1 : total + cost < CAP ? total + cost : CAP;
        }
        totals[key] = total;
        if (total >= 0 && (found < 0 || total < totals[found])) found = key;
    }
    return found;
}

static void polish(const cell_t *cell, const int64_t *totals, int64_t least, int64_t *x, best_t *best)
{
    const int fewer = x[INPUTS - 2] < CORES;
    char close[BANDS] = {0};
    int key, i, move;
    for (key = 0; key < KEYS; key++)
        if (totals[key] >= 0 && (fewer || totals[key] - totals[key] / CLOSE <= least))
            for (i = 1; i <= keys[key][0]; i++) close[keys[key][i]] = 1;
    if (fewer) { /* the cell's moves were chosen for all the cores */
        for (i = 0; i < BANDS; i++)
            for (move = bands[i].moves[0]; close[i] && move < bands[i].moves[1]; move++) follow(seeds[move], x, best);
        return;
    }
    for (i = cell->first + (int)cell->threshold; i < cell->last; i++)
        if (close[seeds[picks[i]][0]]) follow(seeds[picks[i]], x, best);
}

static void answer(int key, const int64_t *x, const best_t *best, result_t *out)
{
    int64_t places[KEYS][TEMPORARIES][2] = {{{0}}}, rings = 0;
    int i;
    out->key = key;
    out->band_count = keys[key][0];
    for (i = 0; i < keys[key][0]; i++) {
        const int number = keys[key][1 + i];
        bands[number].describe(best->state[number], &out->bands[i]);
        if (out->bands[i].cores > out->block_dim) out->block_dim = out->bands[i].cores;
        if (out->bands[i].cores * out->bands[i].ring_bytes > rings) rings = out->bands[i].cores * out->bands[i].ring_bytes;
    }
    workspace(x, places);
    out->workspace_bytes = rings;
    for (i = 0; i < TEMPORARIES; i++) {
        if (!places[key][i][1]) continue;
        out->workspace[i].offset = rings + places[key][i][0];
        out->workspace_bytes += out->workspace[i].bytes = places[key][i][1];
    }
}

static int search(int64_t *x, result_t *out)
{
    const cell_t *cell;
    int64_t totals[KEYS];
    best_t best;
    int i, key, zeros = 0;
    for (i = 0; i < INPUTS - 2; i++) zeros |= (x[i] == 0) << i;
    if (cases[zeros][0] < 0) {
        out->block_dim = 1;
        return 1;
    }
    cell = &cells[cases[zeros][0]];
    while (cell->axis >= 0) cell = &cells[x[cell->axis] <= cell->threshold ? cell->first : cell->last];
    for (i = 0; i < BANDS; i++) best.cost[i] = -1;
    for (i = cell->first; i < cell->first + (int)cell->threshold; i++) follow(seeds[picks[i]], x, &best);
    if ((key = cheapest(&best, totals)) < 0) {
        for (i = cases[zeros][1]; i < cases[zeros][2]; i++) follow(seeds[i], x, &best);
        if ((key = cheapest(&best, totals)) < 0) return 0;
    }
    polish(cell, totals, totals[key], x, &best);
    answer(cheapest(&best, totals), x, &best, out);
    return 1;
}
