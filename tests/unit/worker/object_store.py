"""Just enough of S3, on the loopback address, to see how the real client behaves."""

from tests.support.loopback import Handler

CONTENT = b"content"
_LISTING = b"<ListBucketResult></ListBucketResult>"
_UPLOAD = b"<Result><UploadId>1</UploadId><ETag>1</ETag></Result>"


class Agreeable(Handler):
    def respond(self):
        if self.command == "POST":
            return 200, _UPLOAD
        if "list-type" in self.path:
            return 200, _LISTING
        return 206 if "Range" in self.headers else 200, CONTENT

    def reply(self, _):
        status, content = self.respond()
        headers = {"ETag": "1", "Last-Modified": self.date_time_string()}
        headers["Content-Range"] = f"bytes 0-{len(content) - 1}/{len(content)}"
        return status, headers, content
