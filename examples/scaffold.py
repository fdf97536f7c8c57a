"""SCAFFOLD (Karimireddy et al. 2020, option II): python examples/scaffold.py"""

from torch import Tensor

from fedrbn_ray.api import Method, ServerRound, Step, Updates, UserRound, train


class Scaffold(Method):
    server_lr: float = 1

    def broadcast_extras(self, server: ServerRound) -> dict[str, Tensor]:
        """The server keeps a control variate c, and each user their own c_i. All start at 0."""
        return {n: server.kept.get(n, 0 * server.shared[n]) for n in server.parameter_names}

    def before_step(self, step: Step) -> None:
        for name, parameter in step.f.parameters.items():
            if parameter.grad is not None:
                parameter.grad += step.extras[name] - step.kept.get(name, 0)

    def end_user_round(self, user: UserRound) -> dict[str, Tensor]:
        change = {}
        for name, trained in user.f.parameters.items():
            mean_step = (user.received[name] - trained.detach()) / (user.steps * user.lr)
            change[name] = mean_step - user.extras[name]
            user.kept[name] = user.kept.get(name, 0) + change[name]
        return change

    def aggregate(self, server: ServerRound, updates: Updates) -> dict[str, Tensor]:
        for change in updates.extras:
            for name in change:
                server.kept[name] = server.kept.get(name, 0) + change[name] / len(server.users)
        return updates.mean

    def server_update(self, server: ServerRound, new: dict[str, Tensor]) -> dict[str, Tensor]:
        moved = {n: server.shared[n].lerp(new[n], self.server_lr) for n in server.parameter_names}
        return new | moved  # BN's running statistics are only averaged.


if __name__ == "__main__":
    print(train(method=Scaffold, rounds=6, max_train=400, backend="local").results[["ra", "sa"]])
