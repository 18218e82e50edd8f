"""devlet drivers that each break one rule."""

import time
import uuid

import devlet


class Sound(devlet.Driver):
    name = "toy.example.com"
    apis = ("dra",)

    def discover(self):
        yield devlet.Device("toy-0", "toy", edits=devlet.Edits(env={"TOY": "0"}))


class Restless(Sound):
    id = uuid.uuid4().hex

    def discover(self):
        yield devlet.Device(self.id, "toy")


class MakesFolder(Sound):
    def prepare(self, allocation):
        (self.host.path(self.host.directory) / allocation.id).mkdir()


class RemovesFolder(Sound):
    def prepare(self, allocation):
        (self.host.path(self.host.directory) / allocation.id).mkdir(exist_ok=True)

    def release(self, allocation):
        (self.host.path(self.host.directory) / allocation.id).rmdir()


class Buggy(Sound):
    def prepare(self, allocation):
        return allocation.no_such_field


class Stuck(Sound):
    def prepare(self, allocation):
        time.sleep(600)


class Blind(Sound):
    def discover(self):
        raise OSError("no bus")
