"""bucket://, a store like S3: no folders, no rename, and an upload that shows only once it is complete."""

import fsspec
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem


class Upload(AbstractBufferedFile):
    def _initiate_upload(self):
        self.parts = []

    def _upload_chunk(self, final=False):
        self.parts.append(self.buffer.getvalue())
        if final and self.autocommit:
            self.commit()

    def commit(self):
        self.fs.pipe_file(self.path, b"".join(self.parts))

    def _fetch_range(self, start, end):
        return self.fs.objects[self.path][start:end]


class Bucket(AbstractFileSystem):
    protocol, cachable = "bucket", False
    objects = None

    @staticmethod
    def before_change(path):
        """A test's chance to fail."""

    def ls(self, path, detail=True, **_):
        below = {name[len(path) + 1 :] for name in list(self.objects) if name.startswith(path + "/")}
        names = sorted({f"{path}/{name.partition('/')[0]}" for name in below})
        if not names:
            raise FileNotFoundError(path)
        return [self.info(name) for name in names] if detail else names

    def info(self, path, **_):
        if (data := self.objects.get(path := self._strip_protocol(path))) is not None:
            return {"name": path, "type": "file", "size": len(data)}
        self.ls(path, detail=False)
        return {"name": path, "type": "directory", "size": 0}

    def pipe_file(self, path, value, **_):
        self.before_change(path)
        self.objects[path] = value

    def rm_file(self, path):
        self.before_change(path)
        self.objects.pop(path, None)

    def _open(self, path, mode="rb", block_size=None, autocommit=True, cache_options=None, **options):
        return Upload(self, path, mode, 256, autocommit, **options)


fsspec.register_implementation("bucket", Bucket, clobber=True)
