"""Access to entity tables, the parameters with one row per entity, in full-batch and mini-batch training."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kgfast import _native
from kgfast._batches import RowStep, compact_ids, group_by_id, sort_by_key, update_rows
from kgfast.train.workers import SINGLE_WORKER, Workers

# Entity tables by name. They are stored outside a prediction network, because new entities add rows to them.
Tables = Mapping[str, Tensor]


class TableReader:
    """Gives a loss function the full tables. In mini-batch training, `SparseTables` copies only the rows it needs."""

    is_full_batch = True

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        first_table = next(iter(tables.values()))
        self.num_entities = len(first_table)
        self.device = first_table.device

    def lookup_rows(self, *entity_ids: Tensor) -> tuple[Tables, list[Tensor]]:
        """Returns tables that contain the rows of `entity_ids`, and for each argument its row indices in them.

        A loss function calls this once, with all the entities that it needs.
        """
        return self.tables, list(entity_ids)

    def sample_negatives(self, max_count: int) -> Tensor:
        """Samples up to `max_count` entity ids in random order. They are uniform, so a softmax needs no correction."""
        return torch.randperm(self.num_entities, device=self.device)[:max_count]


def compact_table(table: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `(rows, new_index)` with `rows[new_index] == table[index]` and with `O(len(index))` rows.

    The cost of later operations on `rows` is then independent of the size of `table`.
    """
    if table.requires_grad and len(table) <= 2 * len(index):  # a copy and its gradient would cost more than they save
        return table, index
    unique_index, inverse_index = compact_ids(index, len(table))
    return table.index_select(0, unique_index), inverse_index


class _RoutingPlan(NamedTuple):
    """The arguments of an all-to-all that sends one item per entity id to the workers that store that entity."""

    send_order: Tensor  # indices into the entity ids, grouped by destination rank
    send_counts: list[int]  # by destination rank
    receive_counts: list[int]  # by source rank
    received_rows: Tensor  # for each item that this worker receives, the row index in its own tables


class SparseTables(TableReader):
    """Entity tables for mini-batch training, in which a step reads and updates only the rows that it uses.

    The optimizer is row-wise RMSprop, whose state for a row decays only when that row is updated. It stores two
    numbers per row, where Adam would store two more tables. That state, `moments`, must be in the checkpoint.

    With several `shard_owners`, `tables` are this worker's shards of tables with `num_entities` rows. Rows are then
    fetched from the workers that store them, and gradients are sent back, so all workers must process their
    micro-batches in lockstep.
    """

    is_full_batch = False

    def __init__(self, tables: Tables, shard_owners: Workers = SINGLE_WORKER, num_entities: int | None = None) -> None:
        super().__init__(tables)
        self.shard_owners = shard_owners
        self.num_entities = num_entities or self.num_entities
        self.moments = nn.Module()
        for name, table in tables.items():
            self.moments.register_buffer(name, table.new_zeros(len(table), 2))
            table.requires_grad_(False)
            # Move the table to huge pages. Rows are read in random order, and on small pages each read is a TLB miss.
            table.data = _native.allocate_tensor(table.shape, table).copy_(table)
        # The entity ids and the differentiable copies of their rows, for the current micro-batch.
        self._row_copies: tuple[Tensor, Tables] | None = None
        self._has_fetched = False
        # Buffers for the gradients that the next update applies, reused across steps. The first holds entity ids,
        # `[capacity]`, and then one for each table holds their gradients, `[capacity, row size]`.
        self._pending_buffers = [torch.empty(0, dtype=torch.int64, device=self.device)]
        self._pending_buffers += [table.new_empty(0, table[0].numel()) for table in tables.values()]
        # The number of rows in use in each of those buffers.
        self._pending_count = 0

    def lookup_rows(self, *entity_ids: Tensor) -> tuple[Tables, list[Tensor]]:
        unique_ids, inverse_index = compact_ids(torch.cat(entity_ids), self.num_entities)
        row_copies = {name: rows.requires_grad_() for name, rows in self._fetch_rows(unique_ids).items()}
        self._row_copies = (unique_ids, row_copies)
        return row_copies, list(inverse_index.split([len(ids) for ids in entity_ids]))

    def lookup_rows_with_gradient_buffers(self, entity_ids: Tensor) -> tuple[Tables, Tensor, Tables]:
        """Gives access to rows without autograd, for a loss function that computes its own gradients.

        Unsharded tables are not copied.

        Returns:
            Tables that contain the rows of `entity_ids`; the row index of each id in them; and for each table a
            `[len(entity_ids), row size]` gradient buffer, which the caller must fill.
        """
        gradient_buffers = dict(zip(self.tables, self._reserve_gradient_buffers(entity_ids), strict=True))
        if self.shard_owners.size == 1:
            return self.tables, entity_ids, gradient_buffers
        unique_ids, inverse_index = compact_ids(entity_ids, self.num_entities)
        return self._fetch_rows(unique_ids), inverse_index, gradient_buffers

    def sample_negatives(self, max_count: int) -> Tensor:
        # Sampling with replacement avoids a permutation of all entities.
        return torch.randint(self.num_entities, (min(max_count, self.num_entities),), device=self.device)

    def finish_micro_batch(self) -> None:
        """Moves the gradients of the current micro-batch's row copies to the pending buffers.

        Every worker calls this once per round of micro-batches, even if it had no micro-batch in that round.
        """
        if self.shard_owners.size > 1 and not self._has_fetched:
            # Fetching is a collective operation, so an idle worker joins it with an empty request.
            self._fetch_rows(torch.empty(0, dtype=torch.int64, device=self.device))
        self._has_fetched = False
        if self._row_copies is None:
            return
        entity_ids, row_copies = self._row_copies
        self._row_copies = None
        gradients = [rows.grad for rows in row_copies.values()]
        if all(gradient is None for gradient in gradients):
            return
        for buffer, gradient in zip(self._reserve_gradient_buffers(entity_ids), gradients, strict=True):
            if gradient is None:
                buffer.zero_()
            else:
                buffer.copy_(gradient.reshape(buffer.shape))

    def exchange_gradients(self, workers: Workers) -> None:
        """Replaces the pending gradients with those that all workers computed for the rows that this one stores."""
        entity_ids, *gradients = (buffer[: self._pending_count] for buffer in self._pending_buffers)
        plan = self._plan_routing(entity_ids, workers)
        received_gradients = [
            workers.all_to_all(gradient.index_select(0, plan.send_order), plan.send_counts, plan.receive_counts)
            for gradient in gradients
        ]
        self._pending_count = 0
        buffers = self._reserve_gradient_buffers(plan.received_rows)
        for buffer, gradient in zip(buffers, received_gradients, strict=True):
            buffer.copy_(gradient)

    def apply_gradients(self, row_step: RowStep) -> None:
        """Sums the pending gradients of each row, applies them to the tables, and clears them."""
        pending_rows, *gradients = (buffer[: self._pending_count] for buffer in self._pending_buffers)
        unique_rows, gradient_groups = group_by_id(pending_rows)
        for (name, table), gradient in zip(self.tables.items(), gradients, strict=True):
            flat_table = table.view(len(table), -1)
            update_rows(flat_table, self.moments.get_buffer(name), unique_rows, gradient_groups, gradient, row_step)
        self._pending_count = 0

    def reset_moments(self) -> None:
        """Resets the optimizer state of every row."""
        for moments in self.moments.buffers():
            moments.zero_()

    def _reserve_gradient_buffers(self, rows: Tensor) -> list[Tensor]:
        """Appends `rows`, which may repeat, to the pending rows. Returns a `[len(rows), row size]` view per table.

        The caller must fill the views before the next call, which may reallocate the buffers.
        """
        start = self._pending_count
        stop = start + len(rows)
        if stop > len(self._pending_buffers[0]):
            capacity = stop * 9 // 8  # the margin avoids reallocating for a slightly larger step
            new_buffers = [
                _native.allocate_tensor((capacity, *buffer.shape[1:]), buffer) for buffer in self._pending_buffers
            ]
            for new_buffer, old_buffer in zip(new_buffers, self._pending_buffers, strict=True):
                new_buffer[:start] = old_buffer[:start]
            self._pending_buffers = new_buffers
        self._pending_count = stop
        row_buffer, *gradient_buffers = self._pending_buffers
        row_buffer[start:stop] = rows
        return [buffer[start:stop] for buffer in gradient_buffers]

    def _plan_routing(self, entity_ids: Tensor, workers: Workers) -> _RoutingPlan:
        """Plans an all-to-all with one item for each of `entity_ids`, `[N]`. All workers must call it together."""
        if self.shard_owners.size == 1:
            # Every worker stores the full tables, so each receives all N items, and row indices are entity ids.
            send_order = torch.arange(len(entity_ids), device=self.device).repeat(workers.size)
            send_counts = [len(entity_ids)] * workers.size
            destination_rows = entity_ids
        else:
            # Entity e is row `e // size` of the shard of rank `e % size`. Group the items by that rank.
            rank_ptr, send_order = sort_by_key(entity_ids % workers.size, workers.size)
            send_counts = rank_ptr.diff().tolist()
            destination_rows = entity_ids // workers.size
        # Tell each worker how many items it will receive from this one, and then which of its rows they refer to.
        one_per_rank = [1] * workers.size
        receive_counts = workers.all_to_all(torch.tensor(send_counts), one_per_rank, one_per_rank).tolist()
        received_rows = workers.all_to_all(destination_rows.index_select(0, send_order), send_counts, receive_counts)
        return _RoutingPlan(send_order.long(), send_counts, receive_counts, received_rows)

    def _fetch_rows(self, entity_ids: Tensor) -> Tables:
        """Returns a copy of `full_table[entity_ids]` for each table. With shards, all workers must call it together."""
        self._has_fetched = True
        if self.shard_owners.size == 1:
            return {name: table.index_select(0, entity_ids) for name, table in self.tables.items()}
        plan = self._plan_routing(entity_ids, self.shard_owners)
        fetched_tables = {}
        for name, shard in self.tables.items():
            # Reply to the other workers' requests. Replies travel in the opposite direction, so the counts swap.
            requested_rows = shard.index_select(0, plan.received_rows)
            replies = self.shard_owners.all_to_all(requested_rows, plan.receive_counts, plan.send_counts)
            # The replies arrive grouped by rank. Restore the order of `entity_ids`.
            fetched_tables[name] = torch.empty_like(replies).index_copy_(0, plan.send_order, replies)
        return fetched_tables
