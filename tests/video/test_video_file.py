import itertools
from fractions import Fraction

import av
import numpy as np
import pytest

from data_pipelines.errors import InputError
from data_pipelines.video import base
from data_pipelines.video.frames import open_video
from tests.helpers.media import (
    add_video_stream,
    assert_frames_close,
    encode_frames,
    make_square_video,
    save_video,
)
from vos_jax.cli.demo import DEMO_CLIP_DIRECTORY

FRAMES = make_square_video(30)
CODECS = {
    "mp4": "libx264",
    "mov": "libx264",
    "mkv": "libx264",
    "webm": "libvpx-vp9",
    "avi": "mpeg4",
}


def limit_backward_buffer(monkeypatch, frame_count):
    monkeypatch.setattr(base, "_BACKWARD_BUFFER_BYTES", frame_count * FRAMES[0].nbytes)


def list_packet_offsets(path):
    with av.open(path) as container:
        return [packet.pos for packet in container.demux()]


@pytest.mark.parametrize("suffix", CODECS)
def test_common_containers_are_decoded(tmp_path, suffix):
    video = open_video(save_video(tmp_path / f"take:2 é.{suffix}", FRAMES, CODECS[suffix]))
    assert (video.shape, video.rate, video.length) == ((48, 64), 25, 30)
    indices = [video.find_frame_index(name) for name in ("00029", "7", "30", "first")]
    assert indices == [29, 7, None, None]
    assert_frames_close(video.iterate_frames(), FRAMES)
    assert video.get_timestamp(29) == Fraction(29, 25)


@pytest.mark.parametrize("suffix", [*CODECS, "h264", "ts"])
def test_video_is_read_backward_in_chunks(tmp_path, monkeypatch, suffix):
    limit_backward_buffer(monkeypatch, 4)
    video = open_video(save_video(tmp_path / f"v.{suffix}", FRAMES, CODECS.get(suffix, "libx264")))
    frames = list(video.iterate_frames())
    np.testing.assert_array_equal(list(video.iterate_frames_backward(25)), frames[25::-1])
    np.testing.assert_array_equal(list(video.iterate_frames_backward(25, 3)), frames[25::-3])
    np.testing.assert_array_equal(list(video.iterate_frames(2, 3)), frames[2::3])


@pytest.mark.parametrize("suffix", ["mp4", "ts"])
def test_reading_backward_seeks_instead_of_decoding_from_the_start(tmp_path, monkeypatch, suffix):
    limit_backward_buffer(monkeypatch, 20)
    video = open_video(save_video(tmp_path / f"v.{suffix}", list(FRAMES) * 12))
    expected, decode_frames = list(video.iterate_frames())[::-1], video._decode_frames
    decoded_pts = []

    def record_decoded_frames():
        for frame in decode_frames():
            decoded_pts.append(frame.pts)
            yield frame

    monkeypatch.setattr(video, "_decode_frames", record_decoded_frames)
    np.testing.assert_array_equal(list(video.iterate_frames_backward(len(expected) - 1)), expected)
    assert len(decoded_pts) < 3 * len(expected)


def test_odd_size_is_kept(tmp_path):
    frames = make_square_video(3, 47, 63)
    video = open_video(save_video(tmp_path / "v.webm", frames, "libvpx-vp9"))
    assert_frames_close(video.iterate_frames(), frames)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_display_matrix_is_applied(tmp_path, degrees, is_mirrored):
    video = open_video(save_video(tmp_path / "v.mov", FRAMES[:3], turn=(degrees, is_mirrored)))
    rotated = np.rot90(FRAMES[:3], degrees // 90, axes=(1, 2))
    assert video.shape == rotated.shape[1:3]
    assert_frames_close(video.iterate_frames(), rotated[:, :, ::-1] if is_mirrored else rotated)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_largest_stream_that_is_not_a_still_image_is_selected(tmp_path, suffix):
    thumbnail, proxy = make_square_video(1, 96, 128), FRAMES[:5, ::2, ::2]
    all_frames = [thumbnail, proxy, FRAMES[:5]]
    with av.open(tmp_path / f"v.{suffix}", "w") as container:
        streams = [add_video_stream(container, frames[0].shape) for frames in all_frames]
        for stream, frames in zip(streams, all_frames, strict=True):
            encode_frames(stream, frames)
    video = open_video(tmp_path / f"v.{suffix}")
    assert video.length == 5
    assert_frames_close(video.iterate_frames(), FRAMES[:5])
    assert_frames_close(video.iterate_frames_backward(4), FRAMES[4::-1])


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
@pytest.mark.parametrize("second_start", [0, 14, 90_000], ids=["reset", "continuous", "jump"])
def test_concatenated_segments_give_every_frame(tmp_path, monkeypatch, codec, second_start):
    limit_backward_buffer(monkeypatch, 4)
    with (tmp_path / "v.ts").open("wb") as file:
        for frames, start in [(FRAMES[:14], 0), (FRAMES[14:], second_start)]:
            with av.open(file, "w", format="mpegts") as container:
                stream = add_video_stream(container, (48, 64), codec)
                encode_frames(stream, frames, all_pts=range(start + 5, start + 35))
    video = open_video(tmp_path / "v.ts")
    assert video.length == 30
    assert_frames_close(video.iterate_frames(), FRAMES)
    assert video.get_timestamp(29) == Fraction(29, 25)
    for start in (13, 29):
        assert_frames_close(video.iterate_frames_backward(start), FRAMES[start::-1])


@pytest.mark.parametrize(("start", "stop"), [(14, 15), (11, 12), (15, 18)])  # keyframes: 12, 18
def test_frames_lost_inside_a_segment_are_reported(tmp_path, start, stop):
    path = save_video(tmp_path / "v.ts", FRAMES)
    content, offsets = path.read_bytes(), list_packet_offsets(path)
    path.write_bytes(content[: offsets[start]] + content[offsets[stop] :])
    with pytest.raises(InputError, match="truncated or damaged"):
        list(open_video(path).iterate_frames())


@pytest.mark.parametrize(
    ("packet_index", "shift"),
    [(5, 188), (6, 188), (0, 3 * 188), (6, -188)],
    ids=["before a keyframe", "in a keyframe", "in the first frame", "at the end of a frame"],
)
def test_transport_packet_lost_near_a_keyframe_is_reported(tmp_path, packet_index, shift):
    noise = np.random.default_rng(0).integers(0, 256, FRAMES[:9].shape, np.uint8)
    path = save_video(tmp_path / "v.ts", noise, "libx265")  # its decoder overlooks the loss
    content, offset = path.read_bytes(), list_packet_offsets(path)[packet_index] + shift
    while content[offset + 1 : offset + 3] != b"\x01\x00":  # a table precedes each keyframe
        offset -= 188
    path.write_bytes(content[:offset] + content[offset + 188 :])
    with pytest.raises(InputError, match="truncated or damaged"):
        list(open_video(path).iterate_frames())


@pytest.mark.parametrize("offset_in_packet", [0, 9])
@pytest.mark.parametrize("suffix", CODECS)
def test_truncated_video_yields_its_frames_and_then_raises(tmp_path, suffix, offset_in_packet):
    options = {"movflags": "+faststart"} if suffix in ("mp4", "mov") else {}
    path = save_video(tmp_path / f"cut.{suffix}", FRAMES, CODECS[suffix], **options)
    path.write_bytes(path.read_bytes()[: list_packet_offsets(path)[18] + offset_in_packet])
    frames = []
    with pytest.raises(InputError, match=rf"cut\.{suffix} is truncated.* frame 0001\d"):
        frames.extend(open_video(path).iterate_frames())
    assert_frames_close(frames[:12], FRAMES[:12])


@pytest.mark.parametrize("has_b_frames", [True, False])
def test_damage_that_the_decoder_conceals_is_reported(tmp_path, has_b_frames):
    path = DEMO_CLIP_DIRECTORY / "bunny.mp4"
    if not has_b_frames:  # decoded in several threads
        frames = list(itertools.islice(open_video(path).iterate_frames(), 8))
        with av.open(path := tmp_path / "intact.mp4", "w") as container:
            stream = add_video_stream(container, (128, 128), max_b_frames=0)
            encode_frames(stream, [frame[-128:, :128] for frame in frames])
    content = bytearray(path.read_bytes())
    offset = list_packet_offsets(path)[6] + 40
    content[offset : offset + 20] = bytes(20)
    (tmp_path / "v.mp4").write_bytes(content)
    with pytest.raises(InputError, match=r"v\.mp4 is truncated or damaged at frame 000"):
        list(open_video(tmp_path / "v.mp4").iterate_frames())


def test_video_with_longer_audio_is_not_truncated(tmp_path):
    with av.open(tmp_path / "v.mkv", "w") as container:
        stream, audio = add_video_stream(container, (48, 64)), container.add_stream("aac", 8000)
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 24000), np.float32), "fltp", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        encode_frames(stream, FRAMES)
        container.mux([*audio.encode(silence), *audio.encode()])
    assert_frames_close(open_video(tmp_path / "v.mkv").iterate_frames(), FRAMES)


def test_file_that_is_not_a_video_is_rejected(tmp_path):
    content = save_video(tmp_path / "v.mp4", FRAMES).read_bytes()
    (tmp_path / "v.mp4").write_bytes(content[: len(content) // 2])  # its index was at the end
    for name in ("list.txt", "notes.nfo"):
        (tmp_path / name).write_text("frames/00000.jpg\n" * 500)
    for name, message in [
        ("v.mp4", "truncated"),
        ("absent", "no such"),
        (".", "no images"),
        ("list.txt", "is a text file"),
        ("notes.nfo", "is a text file"),
    ]:
        with pytest.raises(InputError, match=message):
            open_video(tmp_path / name)
