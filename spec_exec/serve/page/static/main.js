// The page's entry point, which starts each of its parts.

import { setUpChat } from "./chat.js";
import { watchServer } from "./connection.js";
import { showStats } from "./dashboard.js";
import { setUpRace } from "./race.js";

setUpChat(document.querySelector("#chat"));
setUpRace(document.querySelector("#race"));
watchServer(showStats);
