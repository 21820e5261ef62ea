"""Tells lost MPEG-TS packets from the boundaries of concatenated segments.

The continuity counter jumps in both cases. FFmpeg flags every jump as corruption, without its
position, except a jump inside the first frame, which it does not flag.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import av
import numpy as np

# The demuxer flags a frame at most this many frames before the jump.
_LOOKAHEAD_PACKET_COUNT = 2
_MIN_SEGMENT_SECONDS = 1  # a longer gap may be a segment that was omitted on purpose
_TRANSPORT_PACKET_SIZES = (188, 192)  # M2TS prefixes each packet with 4 bytes
_SYNC_BYTE, _HAS_PAYLOAD, _HAS_ADAPTATION_FIELD = 0x47, 0x10, 0x20


def flag_damaged_packets(
    packets: Iterator[av.Packet], path: Path
) -> Iterator[tuple[av.Packet, bool]]:
    """Yields each of the `packets` of one stream of `path`, and whether data is missing near it."""
    window = collections.deque(itertools.islice(packets, _LOOKAHEAD_PACKET_COUNT + 1))
    is_first = True
    while window:
        is_damaged = window[0].is_corrupt
        if is_damaged or is_first:
            is_boundary = _classify_counter_jumps(window, path)
            is_damaged = not all(is_boundary) if is_boundary else is_damaged
        yield window.popleft(), is_damaged
        window.extend(itertools.islice(packets, 1))
        is_first = False


def _classify_counter_jumps(packets: Sequence[av.Packet], path: Path) -> list[bool]:
    """Returns, for each jump of the counter among `packets`, whether a segment starts there."""
    offsets = [packet.pos for packet in packets if packet.pos is not None]
    keyframe_offsets = [packet.pos or 0 for packet in packets if packet.is_keyframe]
    gap_offsets = [
        pair[1].pos or 0 for pair in itertools.pairwise(packets) if _has_short_gap(*pair)
    ]
    for size in _TRANSPORT_PACKET_SIZES if offsets else ():
        count = (max(offsets) - min(offsets)) // size + 1
        content = np.fromfile(path, np.uint8, count * size, offset=min(offsets))
        headers = content[: len(content) // size * size].reshape(-1, size)[:, -188:-184].astype(int)
        if (headers[:, 0] == _SYNC_BYTE).all():
            stream_ids = (headers[:, 1] & 0x1F) << 8 | headers[:, 2]
            # The first transport packet starts `packets[0]`, so it has the stream's id.
            (rows,) = np.nonzero((stream_ids == stream_ids[0]) & (headers[:, 3] & _HAS_PAYLOAD > 0))
            before, after = headers[rows[:-1], 3], headers[rows[1:], 3]
            positions = min(offsets) + size * rows[1:]
            # An adaptation field pads the last transport packet of a complete frame. If the frame
            # fills that packet exactly, or the timestamps skip frames, only a counter that restarts
            # at 0 shows a new segment.
            is_complete = (before & _HAS_ADAPTATION_FIELD > 0) & ~np.isin(positions, gap_offsets)
            is_boundary = np.isin(positions, keyframe_offsets) & (is_complete | (after % 16 == 0))
            return is_boundary[(after - before) % 16 != 1].tolist()
    return []


def _has_short_gap(previous: av.Packet, packet: av.Packet) -> bool:
    """Returns whether the timestamps skip a frame or more, but less than a segment's duration."""
    if previous.dts is None or packet.dts is None or not previous.duration or not packet.time_base:
        return False
    step = packet.dts - previous.dts
    return 1.5 * previous.duration < step < _MIN_SEGMENT_SECONDS / packet.time_base
