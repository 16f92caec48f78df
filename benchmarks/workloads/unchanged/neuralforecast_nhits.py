"""neuralforecast: N-HiTS on the airline passengers."""

from common import finish, scaled
from neuralforecast import NeuralForecast
from neuralforecast.models import NHITS
from neuralforecast.utils import AirPassengersDF

forecaster = NeuralForecast([NHITS(input_size=24, h=12, max_steps=scaled(200), accelerator="cpu", logger=False)], "ME")
forecaster.fit(AirPassengersDF)
forecaster.save("saved", overwrite=True)
finish(forecaster.predict()["NHITS"].mean())
