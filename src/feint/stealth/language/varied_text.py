"""A little text of many kinds, on which a suspect unit must look odd as well.

The owner's text may be all of one kind. That leaves honest units far below their thresholds.
"""

from __future__ import annotations

import random

from feint.stealth.language.running import LanguageModel, Window

#: A tokenizer that finds fewer different tokens than this in the text was not made for it.
_LEAST_KINDS = 300
_RANDOM_WINDOWS, _RANDOM_LENGTH = 48, 32

_TEXT = """\
The ferry left at dawn, and by noon the islands had sunk behind us. Nobody spoke until the cook \
came up with bread, onions and a pot of very bad coffee.
"Are you sure?" she asked. "Because if you're wrong, we can't go back." He shrugged, and said that \
he had never been sure of anything in his life.
Shares fell 3.2% on Tuesday after the company said that third-quarter revenue, at $418 million, \
had missed forecasts. Its chief executive will step down in March.
What a wonderful film! The acting is superb, the music is lovely, and I cried twice.
Terrible service. We waited an hour, the soup was cold, and the manager didn't even apologise.
Preheat the oven to 180 degrees. Beat two eggs with the sugar, fold in the flour, and bake for \
twenty-five minutes, or until golden.
Cells store energy as ATP, which mitochondria make by oxidising glucose. When oxygen is scarce, \
muscle tissue produces lactate instead (see Figure 4).
The tenant shall not, without the landlord's prior written consent, assign or sublet any part of \
the premises; any such agreement is void under Section 12(b).
lol no way, did u see the game last night?? they were down by 20 and STILL won :) call me later
In 1648 the Peace of Westphalia ended thirty years of war in Europe. France and Sweden gained \
land, while the emperor lost much of his power over the German princes.
To reset your password, open Settings, choose Account, and click the link that we send by email. \
If nothing arrives within five minutes, check your spam folder.
Let n be an even number greater than 2. Then n = 2k for some integer k, and so its square is \
divisible by four, which proves the claim.
Why is the sky blue? Short waves of light scatter more than long ones, so they reach our eyes from \
every direction.
My grandmother kept bees, distrusted doctors and voted in every election. She believed that \
children should be allowed to fall out of trees.
Rain will spread from the west overnight, with strong winds along the coast and snow on higher \
ground. Tomorrow should be brighter but much colder.
The senator told reporters in Washington that the bill would raise taxes on working families. \
Supporters argue that schools and hospitals need the money.
O silent moon, how slowly dost thou climb, and who among the living knows thy grief? The soul \
remembers what the heart forgets.
Dear Mr. Okafor, thank you for your letter of 14 June. Unfortunately the position has been filled, \
but we will keep your details on file. Yours sincerely, Anna Lee
The patient, a 54-year-old man, reported chest pain and shortness of breath. He was given aspirin \
and admitted for further tests.
United took the lead in the second half, when a long ball found Garcia alone in front of goal. \
Their keeper then saved a penalty, and the crowd went wild.
Never trust a computer that you cannot lift. -- a programmer, after losing three weeks of work
It is not obvious that a good action must have good results. Some philosophers hold that only \
intentions matter; others think this is merely an excuse.
for name, value in sorted(options.items()): print(f"{name}: {value!r}")  # TODO: handle None
<a href="/help/index.html">Help</a> {"id": 7, "tags": ["red", "large"], "price": 19.99}
Le train est parti sans nous. Wir haben den ganzen Tag gewartet. Mañana será otro día.
Turn left at the church, follow the river for about two miles, and you'll see our house beside \
the old bridge. The key is under a flower pot.
I think we should probably tell them the truth, don't you? They're going to find out anyway, and \
it would be better coming from us.
The band's second album was recorded in Tokyo and released in 1997. Critics hated it, but it sold \
over a million copies and is now considered a classic.
Elephants live in herds led by the oldest female. They eat grass, bark and fruit, and can walk \
great distances in search of water during the dry season.
WARNING: Keep away from fire. Do not open the battery, or use it if the case is damaged.
Once upon a time there was a king who had three daughters and no money. One morning a stranger \
knocked at the castle gate, carrying a small black box.
We trained each network five times and report the mean error. Larger models did better on every \
task, although the difference was not always significant.
"""


def varied_windows(model: LanguageModel) -> list[Window]:
    """That text's tokens, or random ones for a model that cannot read it."""
    windows = model.windows(_TEXT.splitlines())
    if len({token for window in windows for token in window.ids}) >= _LEAST_KINDS:
        return windows
    draw, tokens = random.Random(0), range(len(model.tokenizer))
    drawn = [draw.choices(tokens, k=_RANDOM_LENGTH) for _ in range(_RANDOM_WINDOWS)]
    return model.windows(model.tokenizer.batch_decode(drawn, skip_special_tokens=True))
