"""Models trained on the toy problems, and image files for them."""

from PIL import Image
from toy_problems import drive, stream_data, toy_plan, toy_survey

from metatrail.orchestrator.models.export import exported


def export(folder, name, *overrides, data=None):
    plan, data = toy_plan(folder, [name], "search.trials=1", "seeds=1", *overrides, data=data)
    drive(plan, data)
    study = plan.studies[-1]
    model = exported(study, study.finals[0], toy_survey(study.experiment, data), data)
    model.save(folder / "model")
    return folder / "model", study


def write_classes(folder, counts, first=0):
    """Class folders of plainly different patterns, and one more image of each to predict."""
    images, queries = stream_data(noise=0.03).inputs, []
    for n, (label, count) in enumerate(counts.items(), first):
        (folder / label).mkdir(parents=True)
        for m in range(count):
            Image.fromarray(images[20 * n + m]).save(folder / label / f"{m}.png")
        queries.append(folder.parent / f"{folder.name}-query{n}.png")
        Image.fromarray(images[20 * n + 19]).save(queries[-1])
    return folder, queries
