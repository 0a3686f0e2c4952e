"""AWS, as moto on the laptop's own network. Each instance that it runs is a `Machine`."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest import mock

from machines import ADDRESSES, NAMES, Machine
from moto import settings
from moto.ec2.exceptions import EC2ClientError
from moto.ec2.models import EC2Backend
from moto.server import ThreadedMotoServer

VARIABLES = {
    "AWS_ENDPOINT_URL": f"http://{ADDRESSES['laptop']}:5000",
    "AWS_ACCESS_KEY_ID": "nobody",
    "AWS_SECRET_ACCESS_KEY": "none",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class Cloud:
    def __init__(self, root, laptop):
        self.root, self.laptop = root, laptop
        self.instances, self.machines = [], {}  # in order of launch
        self.full_zone, self.refused = None, 0  # where GPU machines have run out
        # A machine ends with the thread that booted it, and a request's thread is short-lived.
        self.power = ThreadPoolExecutor(1)

    @property
    def states(self):
        return [each.state for each in self.instances]

    @contextmanager
    def serving(self):
        server = ThreadedMotoServer(ADDRESSES["laptop"], 5000, verbose=False)
        with ExitStack() as stack:
            stack.enter_context(self.power)
            stack.enter_context(mock.patch.dict(os.environ, MOTO_IAM_LOAD_MANAGED_POLICIES="true"))
            stack.enter_context(mock.patch.object(settings, "ENABLE_AMI_VALIDATION", True))
            for action in ("run", "start", "stop", "terminate"):
                name = f"{action}_instances"
                stack.enter_context(mock.patch.object(EC2Backend, name, self.instead_of(name)))
            with open(f"/proc/{self.laptop.pid}/ns/net") as network:  # noqa: PTH123
                self.power.submit(os.setns, network).result()
            self.power.submit(server.start).result()
            try:
                yield self
            finally:
                server.stop()
                for machine in self.machines.values():
                    machine.pull_the_plug()

    def instead_of(self, name):
        plain = getattr(EC2Backend, name)
        action = getattr(self, name, lambda plain, *arguments: plain(*arguments))

        def act(*arguments, **options):
            result = action(plain, *arguments, **options)
            self.power.submit(self.switch_machines).result()
            return result

        return act

    def run_instances(self, plain, ec2, image, *arguments, **options):
        self.check_capacity(options["instance_type"], ec2.get_subnet(options["subnet_id"]))
        if image.startswith("resolve:ssm:"):
            if options["tags"]["instance"]["ray-node-type"] != "head":  # so the head is asking
                raise EC2ClientError("SsmAccessDenied", "The role may not read the parameter.")
            image = ec2.describe_images()[0].id
        reservation = plain(ec2, image, *arguments, **options)
        for instance in reservation.instances:
            self.instances.append(instance)
            machine = Machine(self.root, NAMES[len(self.instances)], self.laptop)
            machine.export(VARIABLES)
            with (machine.home / ".ssh/metatrail.pub").open("a") as authorised:
                authorised.write(ec2.key_pairs[instance.key_name].public_key)
            self.machines[instance.id] = machine
        return reservation

    def start_instances(self, plain, ec2, ids):
        for instance in map(ec2.get_instance, ids):
            self.check_capacity(instance.instance_type, ec2.get_subnet(instance.subnet_id))
        return plain(ec2, ids)

    def check_capacity(self, kind, subnet):
        if kind.startswith("g") and subnet.availability_zone == self.full_zone:
            self.refused += 1
            raise EC2ClientError("InsufficientInstanceCapacity", "The zone is full.")

    def switch_machines(self):
        for instance in self.instances:
            machine, card = self.machines[instance.id], instance.nics[0]
            card.private_ip_address = card.public_ip = ADDRESSES[machine.name]
            if instance.state != "running":
                machine.pull_the_plug()
            elif not machine.is_on():
                machine.boot()
