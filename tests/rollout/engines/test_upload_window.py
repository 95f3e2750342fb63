from types import SimpleNamespace

from rollout.engines.vllm.upload_window import UploadWindow


class Upload:
    def __init__(self, size):
        self.size, self.was_awaited = size, False

    def addressable_data(self, index):
        return SimpleNamespace(nbytes=self.size)

    def block_until_ready(self):
        self.was_awaited = True
        return self


def test_uploads_are_awaited_only_when_the_next_would_not_fit():
    window, uploads, queued_bytes = UploadWindow(room=10), [], []
    for size in (3, 3, 3, 3, 10, 12, 1, 1):
        upload = Upload(size)
        window.make_room_for(upload)
        window.add(upload)
        uploads.append(upload)
        queued_bytes.append(sum(each.size for each in uploads if not each.was_awaited))
    assert queued_bytes == [3, 6, 9, 9, 10, 12, 1, 2]
