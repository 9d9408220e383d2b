#pragma once

#include <string_view>

namespace rankwise {

/// What is trained on when no data is given. Its lines are of uneven length on purpose.
inline constexpr std::string_view kBuiltInText = R"(The miller had one stone, and it was slow.
So he bought eight.
Each stone took a part of the grain, and each part went into a sack of its own.
At night the sacks were poured together.
It was quick.
But was it the same flour?
He could not tell by looking, for flour is white whether it is right or wrong.
He could not tell by weighing, for two sacks that change places weigh what they did before.
The bread rose, more or less.
Nobody complained.
One winter the fourth stone slipped, and ground its share twice.
The bread still rose.
It was a little flat, and the baker blamed the yeast.
Then he blamed the oven.
Then the weather.
In spring the miller's daughter came home, and she asked what nobody had asked.
What does the old stone say?
She took one measure of grain and ground it the old way, slowly, from start to end.
She took the same measure and gave it to the eight.
She laid the two side by side after every turn, and not only at the last.
No two heaps are ever quite alike, so first she learned how much the old stone differs from itself.
That much she forgave.
No more.
The first stone was true.
The second was true, and so was the third.
At the fourth she stopped.
Here, she said, and by a factor of two.
They mended it before noon.
After that they kept the old stone by the door, and whenever they moved a belt or added a wheel,
they ground one measure both ways before they ground a thousand.
It cost them a morning.
It saved them the winter.
)";

}  // namespace rankwise
