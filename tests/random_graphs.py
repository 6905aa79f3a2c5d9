"""Seeded tile graphs. The listed order is a valid one, and keeps within the memories that cannot spill."""

import itertools
import random

ROW = 64  # bytes in a row of a tile: 16 of fp32


class Builder:
    def __init__(self):
        self.tensors, self.ops, self.numbers = {}, [], itertools.count()

    def tensor(self, memory, rows, of=None, row=0, dtype="fp32"):
        """A buffer, or the part of the tensor `of` that starts at one of its rows."""
        name = f"{memory.lower()}{next(self.numbers)}"
        self.tensors[name] = {"name": name, "memory": memory, "shape": [rows, 16], "dtype": dtype}
        if of is not None:
            own = self.tensors[of]
            offset = [own.get("offset", [0])[0] + row, 0]
            self.tensors[name] |= {"alias_of": own.get("alias_of", of), "offset": offset, "dtype": own["dtype"]}
        return name

    def op(self, kind, pipe, inputs, output, **more):
        name = f"{kind}{next(self.numbers)}"
        self.ops.append({"name": name, "kind": kind, "pipe": pipe, "inputs": inputs, "outputs": [output], **more})
        return output

    def rows(self, name):
        return self.tensors[name]["shape"][0]

    def buffer(self, name):
        return self.tensors[name].get("alias_of", name)


class RandomGraph(Builder):
    def __init__(self, seed, target):
        super().__init__()
        self.rng, self.target = random.Random(seed), target
        self.tiles, self.staged, self.stored = [], [], []  # values that may still be read, in UB, L1 and DDR
        self.cores = self.rng.choice([1, 2])

    def work(self, kind, pipe, inputs, output, **more):
        cycles = {"cycles": self.rng.randint(1, 60)} if self.rng.random() < 0.9 else {}
        return self.op(kind, pipe, inputs, output, **cycles, **more)

    def fresh(self, memory):
        return self.tensor(memory, self.rng.choice([2, 4, 4, 6, 8]))

    def load(self, output):
        fitting = [name for name in self.stored if self.rows(name) == self.rows(output)]
        source = self.rng.choice(fitting) if fitting else self.tensor("DDR", self.rows(output))
        return self.work("copy_in", "MTE2", [source], output)

    def tile(self):
        if not self.tiles or self.rng.random() < 0.25:
            self.tiles.append(self.load(self.fresh("UB")))
            return self.tiles[-1]
        return self.rng.choice(self.tiles[-8:])

    def compute(self):
        self.tiles.append(self.work("add", "VECTOR", [self.tile(), self.tile()], self.fresh("UB")))

    def view(self):
        whole = self.tile()
        rows = self.rng.randint(1, self.rows(whole))
        part = self.tensor("UB", rows, whole, self.rng.randint(0, self.rows(whole) - rows))
        self.tiles.append(self.op("view", None, [whole], part))

    def in_place(self):
        old, other = self.tile(), self.tile()
        new = self.work("mul", "VECTOR", [old, other], self.tensor("UB", self.rows(old), old))
        self.tiles = [*(name for name in self.tiles if self.buffer(name) != self.buffer(old)), new]

    def assemble(self, memory="UB"):
        whole = self.tensor(memory, 8)
        count = self.rng.choice([2, 4])
        for k in range(count):
            piece = self.tensor(memory, 8 // count, whole, 8 // count * k)
            if memory == "L1":
                self.stage(piece)
            elif self.rng.random() < 0.3:
                self.load(piece)
            else:
                self.work("exp", "VECTOR", [self.tile()], piece)
            self.op("assemble", None, [piece], whole)
            if self.rng.random() < 0.3:
                self.staged.append(self.load(self.fresh("L1"))) if memory == "L1" else self.compute()
        (self.tiles if memory == "UB" else self.staged).append(whole)

    def stage(self, output):
        source = self.work("exp", "VECTOR", [self.tile()], self.tensor("UB", self.rows(output)))
        if self.rng.random() < 0.4:
            source = self.work("convert", "VECTOR", [source], self.tensor("UB", self.rows(output)))
        return self.work("move", "MTE3", [source], output)

    def operand(self, memory):
        draw = self.rng.random()
        if draw < 0.15:
            self.assemble("L1")
        elif draw < 0.3:
            self.staged.append(self.stage(self.fresh("L1")))
        elif draw < 0.5 or not self.staged:
            self.staged.append(self.load(self.fresh("L1")))
        source = self.staged[-1] if draw < 0.5 else self.rng.choice(self.staged[-6:])
        return self.work("move", "MTE1", [source], self.tensor(memory, self.rows(source)))

    def product(self):
        result = None
        for _ in range(self.rng.choice([1, 1, 2, 3])):
            inputs = [self.operand("L0A"), self.operand("L0B")]
            if result is None and self.rng.random() < 0.3:
                inputs.append(self.work("move", "MTE1", [self.load(self.tensor("L1", 1))], self.tensor("BT", 1)))
            result = self.work("matmul", "CUBE", inputs + [result] * bool(result), self.tensor("L0C", 8, result))
        draw = self.rng.random()
        if draw < 0.3:
            self.work("copy_out", "FIXP", [result], self.tensor("DDR", 8))
        elif draw < 0.6:
            for k in range(2):
                half = self.work("move", "FIXP", [result], self.tensor("UB", 4), src_offset=[4 * k, 0])
                pin = {"core": f"vector{k}"} if self.cores == 2 else {}
                own = self.work("exp", "VECTOR", [half], self.tensor("UB", 4), **pin)
                self.work("copy_out", "MTE3", [own], self.tensor("DDR", 4))
        else:
            for memory in self.rng.choices(["UB", "L1"], k=self.rng.randint(1, 2)):
                output = self.tensor(memory, 8, dtype=self.rng.choice(["fp16", "fp32"]))
                (self.tiles if memory == "UB" else self.staged).append(self.work("move", "FIXP", [result], output))

    def store(self):
        tile = self.tile()
        fitting = [name for name in self.stored if self.rows(name) == self.rows(tile)]
        if fitting and self.rng.random() < 0.5:  # overwrite what loads have read, so that they cannot be repeated
            self.stored.remove(old := fitting[-1])
            self.stored.append(self.work("copy_out", "MTE3", [tile, old], self.tensor("DDR", self.rows(tile), old)))
        else:
            self.stored.append(self.work("copy_out", "MTE3", [tile], self.tensor("DDR", self.rows(tile))))


class OddGraph(RandomGraph):
    """Legal but rare: no cycles, no bytes, reshapes, shared sources, and accumulators that are read late."""

    def __init__(self, seed, target):
        super().__init__(seed, target)
        self.results = []

    def work(self, kind, pipe, inputs, output, **more):
        super().work(kind, pipe, inputs, output, **more)
        if self.rng.random() < 0.1:
            self.ops[-1]["cycles"] = 0
        if self.rng.random() < 0.05 and len(self.ops) > 1:
            self.ops[-1]["after"] = [self.rng.choice(self.ops[:-1])["name"]]
        if kind == "matmul":
            self.results = [name for name in self.results if self.buffer(name) != self.buffer(output)] + [output]
        return output

    def stage(self, output):
        draw = self.rng.random()
        if draw < 0.3:
            return self.work("move", "MTE3", [self.tile()], output)
        if draw < 0.5:
            converted = self.work("convert", "VECTOR", [self.tile()], self.tensor("UB", self.rows(output)))
            return self.work("move", "MTE3", [converted], output)
        if draw < 0.7 and self.results:
            return self.work("move", "FIXP", [self.results[-1]], output)
        return super().stage(output)

    def compute(self):
        draw = self.rng.random()
        if draw < 0.1:
            self.work("sum", "VECTOR", [self.tile()], self.tensor("UB", 0))
        elif draw < 0.2:
            self.tiles.append(self.work("sum", "VECTOR", [self.tile()], self.tensor("UB", 3, dtype="i8")))
            self.ops[-1]["outputs"].append(self.tensor("UB", 1))
        elif draw < 0.3:
            whole = self.tile()
            flat = self.op("reshape", None, [whole], self.tensor("UB", self.rows(whole), whole))
            self.tensors[flat]["shape"] = [16 * self.rows(whole)]
            self.tiles.append(self.work("exp", "VECTOR", [flat], self.fresh("UB")))
        elif draw < 0.6 and self.results:
            late = self.rng.choice(self.results[-3:])
            output = self.tensor("UB", 8, dtype=self.rng.choice(["fp16", "f16", "fp32"]))
            self.tiles.append(self.work("move", "FIXP", [late], output))
        else:
            super().compute()


def random_graph(seed, steps=12, target=None, odd=False):
    """A graph in our format, as a dict: views, assembles, work in place and cube chains in memories of a few tiles.

    An `odd` one may have no schedule.
    """
    own = (OddGraph if odd else RandomGraph)(seed, target or ("ascend910b", "ascend950")[seed % 2])
    moves = [own.compute, own.compute, own.view, own.in_place, own.assemble, own.store]
    moves += [own.product] * own.rng.choice([0, 1, 3])
    for _ in range(steps):
        own.rng.choice(moves)()
    for tile in own.tiles[:: own.rng.randint(1, 3)]:
        own.work("copy_out", "MTE3", [tile], own.tensor("DDR", own.rows(tile)))
    rows = {"UB": [24, 28, 40], "L1": [16, 24, 40], "L0A": [8, 16], "L0B": [8, 16], "L0C": [8, 16], "BT": [2]}
    graph = {
        "name": f"random{seed}",
        "target": own.target,
        "capacities": {memory: ROW * own.rng.choice(choices) for memory, choices in rows.items()},
        "vector_cores": own.cores,
        "fixed_order": own.rng.random() < 0.3,
        "tensors": list(own.tensors.values()),
        "ops": own.ops,
    }
    if odd:
        if not graph["fixed_order"]:
            own.rng.shuffle(own.ops)
        graph |= own.rng.choice([{}, {"slots": {"UB": 4}}, {"reserved": {"UB": [[0, 40]], "L1": [[512, 544]]}}])
        graph["coupled"] = own.cores == 1 and own.rng.random() < 0.3
    return graph


def random_contest_graph(seed, count=12, odd_edges=0):
    """Nodes and Edges with shuffled ids. `odd_edges` join any two nodes, ALLOC and FREE among them."""
    rng = random.Random(seed)
    nodes, edges, writer, users = [], [], {}, {}

    def add(**node):
        nodes.append(node)
        return len(nodes) - 1

    for buffer in range(count):
        alloc = add(Op="ALLOC", BufId=buffer, Size=rng.choice([64, 128, 256, 300]), Type=rng.choice(["UB", "UB", "L1"]))
        users[buffer] = [alloc]
        if odd_edges and rng.random() < 0.1:
            continue
        inputs = rng.sample(sorted(writer), min(len(writer), rng.randint(0, 2)))
        kind, pipe = ("ADD", rng.choice(["VECTOR", "CUBE", "MTE3"])) if inputs else ("COPY_IN", "MTE2")
        writer[buffer] = own = add(Op=kind, Pipe=pipe, Cycles=rng.randint(1, 400), Bufs=[buffer, *inputs])
        edges += [(writer[other], own) for other in inputs] + [(alloc, own)] * (not odd_edges or rng.random() < 0.8)
        for other in (buffer, *inputs):
            users[other].append(own)
    rank = {k: k for k in range(len(nodes))}
    for own in users.values():
        free = add(**nodes[own[0]] | {"Op": "FREE"})
        rank[free] = rng.randint(own[-1], min(own[-1] + 4, len(nodes))) + 0.5 + free / 1e6
        edges += [(user, free) for user in own if not odd_edges or rng.random() < 0.8]
    order = sorted(rank, key=rank.get)
    for _ in range(odd_edges):
        first = rng.randrange(len(order) - 1)
        edges.append((order[first], order[rng.randint(first + 1, min(first + 6, len(order) - 1))]))
    ids = rng.sample(range(len(nodes)), len(nodes))
    listed = [{"Id": ids[k], **node} for k, node in enumerate(nodes)]
    return {"Nodes": listed, "Edges": [[ids[a], ids[b]] for a, b in edges]}
